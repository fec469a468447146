"""Partition smoothing: g(x) is the base model's plurality over the cell of x."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Bracket, Searched
from sepbench_defenses.constancy import Constancy
from sepbench_defenses.partition.arrays import Floats, Ints
from sepbench_defenses.partition.carving import BallCarving
from sepbench_defenses.partition.cells import OUTSIDE, Partition
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.proofs import proofs_of
from sepbench_defenses.partition.schemes import EMPTY, CellLabels, CubeSchemeB, SchemeA, SchemeB, number_cells
from sepbench_defenses.partition.search import Searcher
from sepbench_defenses.partition.table import distinct
from sepbench_defenses.partition.votes import Ballot
from sepbench_verifiers.cells import Cells

MAX_STORED_VOTES = 4096

Family: TypeAlias = Callable[[np.random.Generator], Partition]
"""A random partition: draws one of its outcomes."""


def as_array(x: Tensor) -> Floats:
    return x.detach().cpu().numpy().astype(np.float64)


@dataclass(frozen=True)
class Voters:
    """Who votes in a cell. Scheme A needs `labels`, the base model's for `points`; Scheme B needs `ask`."""

    points: Floats
    """The unlabeled sample in the frame's coordinates, shuffled."""
    labels: Ints | None
    ask: Callable[[Floats], Ints] | None
    ballot: Ballot
    shared_seats: bool = False
    """Whether Scheme B's voters have the same places in all cubes."""

    def labelling(self, partition: Partition, seed: int) -> CellLabels:
        """The labels that these voters give to the cells of `partition`."""
        a = None if self.labels is None else SchemeA(partition, self.points, self.labels, self.ballot)
        if self.ask is None:
            return CellLabels(partition, a, None)
        if self.shared_seats and isinstance(partition, Cubes):
            return CellLabels(partition, a, CubeSchemeB(partition, self.ask, self.ballot, seed))
        return CellLabels(partition, a, SchemeB(partition, self.ask, self.ballot, seed))


@dataclass(frozen=True)
class Recipe:
    """All that the draws of one defense share."""

    frame: Frame
    family: Family
    voters: Voters
    box: sepbench.Box | None
    chosen: Mapping[str, float | int | str] = field(default_factory=dict)
    constancy: Callable[[], Constancy | None] | None = None
    logits: sepbench.Logits | None = None
    """The base model's, from the CPU to the CPU."""


class PartitionSmoothing:
    """One draw of a recipe. It offers every optional protocol but `Differentiable` and `Sampled`."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        self.recipe = recipe
        self.partition = recipe.family(np.random.default_rng(seed))
        self._labels = recipe.voters.labelling(self.partition, seed)
        self._searched = Searched(self.search, recipe.box)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self.predict(as_array(x))).to(x.device)

    @property
    def sampled_cells(self) -> int:
        """How many cells have voted by Scheme B."""
        return self._labels.sampled

    def predict(self, x: Floats) -> Ints:
        """The labels of float64 inputs."""
        return self._labels(self._locate(x))

    def search(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat, *, thorough: bool = True) -> Bracket:
        """Certificates and witnesses, as `Searcher` finds them."""
        frame, logits = self.recipe.frame, self.recipe.logits
        searcher = Searcher(self.partition, self._labels, frame, self.predict, lambda: self._constancy, logits)
        here = replace(moves, x=moves.x.detach().cpu(), bounds=None if moves.bounds is None else moves.bounds.cpu())
        found = searcher.search(here, y.cpu().numpy(), threat, thorough=thorough)
        return Bracket(found.radius.to(y.device), found.candidate.to(y.device))

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate | None:
        """The largest ε of the threat within which every cell is proven to have label y."""
        return None if self.partition.stateful else self._searched.certify(x, y, threat)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        """For each point, an input of another label within the least ε of the threat at which one was found."""
        if self.partition.stateful:
            return torch.full_like(x, torch.nan)
        return self._searched.candidates(x, y, threat)

    def search_within(
        self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat
    ) -> tuple[sepbench.Certificate, Tensor]:
        if self.partition.stateful:
            raise sepbench.NotApplicable("the lazy partition has no cells to search")
        return self._searched.search_within(moves, y, threat)

    def proofs(self, query: sepbench.Query) -> sepbench.Proofs:
        return proofs_of(self._stored, query)

    def redraw(self, generator: torch.Generator) -> "PartitionSmoothing":
        return PartitionSmoothing(self.recipe, sepbench.draw_seed(generator))

    def cells(self, x: Tensor) -> Tensor:
        keys = self._locate(as_array(x))
        return torch.from_numpy(np.where(keys[:, 0] == OUTSIDE, -1, distinct(keys)[1])).to(x.device)

    def padding(self, x: Tensor, norm: float) -> Tensor:
        frame = self.recipe.frame
        return torch.from_numpy(self.partition.padding(frame.coordinates(as_array(x)), frame, norm)).to(x.device)

    def chosen(self) -> Mapping[str, float | int | str]:
        return self.recipe.chosen

    def statistics(self, x: Tensor) -> Mapping[str, float]:
        """The shares of `x` `outside` all cells and, for Scheme A, in `empty` ones; and the number of `cells`.

        That is the size of the net for ball carving, and otherwise counts the cells that hold unlabeled data.
        """
        figures = self._vacancies(x)
        if isinstance(self.partition, BallCarving):
            figures["cells"] = len(self.partition.order)
        elif not self.partition.stateful:
            figures["cells"] = len(number_cells(self.partition, self.recipe.voters.points)[0])
        return figures

    def deserts(self, x: Tensor) -> bool:
        """Whether most of `x` lies in no cell or, with nobody else to vote, in one without data."""
        figures = self._vacancies(x)
        return figures["outside"] + (figures["empty"] if self._labels.b is None else 0) > 0.5

    def _vacancies(self, x: Tensor) -> dict[str, float]:
        keys = self._locate(as_array(x))
        inside = keys[:, 0] != OUTSIDE
        figures = {"outside": float((~inside).sum() / max(1, len(x)))}
        if self._labels.a is not None:
            cells, place = distinct(keys[inside])
            figures["empty"] = float((self._labels.a(cells)[place] == EMPTY).sum() / max(1, len(x)))
        return figures

    @cached_property
    def _constancy(self) -> Constancy | None:
        return self.recipe.constancy() if self.recipe.constancy else None

    @cached_property
    def _stored(self) -> Cells:
        """Every ball with its label, for which they all vote."""
        carving = self.partition
        if not isinstance(carving, BallCarving) or self.recipe.frame.axes is not None:
            raise sepbench.NotApplicable("of the random partitions, only ball carving without `project` writes proofs")
        if self._labels.b is not None and len(carving.order) > MAX_STORED_VOTES:
            raise sepbench.NotApplicable(f"more than {MAX_STORED_VOTES:,} cells would have to vote by Scheme B")
        labels = self._labels(np.arange(len(carving.order))[:, None])
        return Cells(carving.net.centres[carving.order].astype(np.float64), labels.astype(np.int64), carving.radius)

    def _locate(self, x: Floats) -> Ints:
        """Keys for inputs. One that holds a NaN or an infinity is in no cell."""
        if np.isfinite(x).all():
            return self.partition.locate(self.recipe.frame.coordinates(x))
        keys = np.full((len(x), self.partition.width), OUTSIDE)
        finite = np.isfinite(x).all(1)
        keys[finite] = self._locate(x[finite])
        return keys
