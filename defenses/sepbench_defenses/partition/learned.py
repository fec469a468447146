"""Partition smoothing over learned cells. They are few, so all vote at once, which leaves a nearest-site rule."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.bracket import Searched
from sepbench_defenses.neighbours.other_norms import search_sites
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.partition import polyhedra
from sepbench_defenses.partition.assembly import Electorate
from sepbench_defenses.partition.classifier import as_array
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.proofs import proofs_of
from sepbench_defenses.partition.prototypes import BATCH, jittered_batches, learn_sites, seed_sites, warped
from sepbench_defenses.partition.voronoi import VoronoiCells
from sepbench_verifiers.cells import Cells

CELLS, EPOCHS = 1000, 15
Margin: TypeAlias = Literal["bisector", "polyhedron"]


def learn_cells(
    setting: sepbench.Setting,
    electorate: Electorate,
    cells: int = CELLS,
    epochs: int = EPOCHS,
    radius: float | sepbench.Auto = "auto",
    jitter: float = 0.0,
    warp: float = 0.0,
    margin: Margin = "bisector",
) -> VoronoiCells:
    """Cells learned from the unlabeled sample as the base model labels it, for margins of `radius` or the run's ε.

    The sites are kept with the results, since training rounds differently on another machine.
    """
    if warp and len(setting.shape) < 2:
        raise sepbench.InputError("warp: only images can be bent. Use jitter.")
    points, labels = electorate.voters.points, electorate.voters.labels
    x = torch.from_numpy(points).to(setting.device)
    data = sepbench.Split(x, setting.base(x) if labels is None else torch.from_numpy(labels).to(setting.device))
    generator = sepbench.generator_for("sites", electorate.seed)
    start = seed_sites(data, cells, generator)
    threat = setting.threat if radius == "auto" else replace(setting.threat, eps=(radius,))
    holder = nn.ParameterDict({"sites": nn.Parameter(start.x.clone(), requires_grad=False)})

    def train(_: torch.Generator) -> None:
        size = BATCH if margin == "bisector" else polyhedra.BATCH
        batches = jittered_batches(data, jitter, setting.box, generator, size)
        if warp:
            batches = warped(batches, setting.shape, warp, setting.box, generator)
        if margin == "bisector":
            holder["sites"].copy_(learn_sites(start, data, batches, threat, setting.box, epochs))
        else:
            holder["sites"].copy_(polyhedra.learn_shields(start, data, batches, max(threat.eps), setting.box, epochs))

    setting.fit(holder, train)
    return VoronoiCells.around(_without_outvoted(sepbench.Split(holder["sites"], start.y), data).cpu().numpy(), points)


def _without_outvoted(sites: sepbench.Split, data: sepbench.Split) -> Tensor:
    """The sites whose cells do not favour another label than they were learned for.

    Such a cell would change sides in the vote, and cut the margins of all the points around it.
    """
    kept = torch.arange(len(sites), device=sites.y.device)
    cell, moved = torch.empty_like(data.y), torch.ones_like(data.y, dtype=torch.bool)
    width = int(data.y.max()) - sepbench.ABSTAIN + 1
    while True:
        cell[moved] = Sites(sites.x[kept].double(), kept, 2.0)(data.x[moved])
        votes = (cell * width + data.y - sepbench.ABSTAIN).bincount(minlength=len(sites) * width).view(-1, width)
        outvoted = (votes.argmax(1) + sepbench.ABSTAIN != sites.y) & votes.any(1)
        moved = outvoted[cell]
        if not moved.any() or moved.all():
            return sites.x[kept]
        kept = kept[~outvoted[kept]]


@dataclass(frozen=True)
class VoronoiSmoothing:
    """`sites` are those of `partition`, each with the label that its cell voted for."""

    partition: VoronoiCells
    sites: Sites
    box: sepbench.Box | None
    tuned: Mapping[str, float | int | str]

    @classmethod
    def voted(cls, partition: VoronoiCells, electorate: Electorate, setting: sepbench.Setting) -> "VoronoiSmoothing":
        labels = electorate.voters.labelling(partition, electorate.seed)(np.arange(len(partition.means))[:, None])
        sites = Sites(partition.sites.x.to(setting.device), torch.from_numpy(labels).to(setting.device), 2.0)
        return cls(partition, sites, setting.box, electorate.chosen)

    def __call__(self, x: Tensor) -> Tensor:
        cells = self.cells(x)
        return self.sites.y[cells].where(cells >= 0, sepbench.ABSTAIN)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        """The distance to the nearest error in ℓ2, and a lower bound on it in ℓ1 and ℓ∞."""
        return self._searched.certify(x, y, threat)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        return self._searched.candidates(x, y, threat)

    def search_within(
        self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat
    ) -> tuple[sepbench.Certificate, Tensor]:
        return self._searched.search_within(moves, y, threat)

    def proofs(self, query: sepbench.Query) -> sepbench.Proofs:
        return proofs_of(self._stored, query)

    def cells(self, x: Tensor) -> Tensor:
        """An input that holds a NaN or an infinity is in no cell."""
        finite = x.isfinite().all(1)
        return self.sites.nearest(x.detach().where(finite[:, None], 0)).where(finite, -1)

    def padding(self, x: Tensor, norm: float) -> Tensor:
        return torch.from_numpy(self.partition.padding(as_array(x), Frame(x.shape[1]), norm)).to(x.device)

    def chosen(self) -> Mapping[str, float | int | str]:
        return self.tuned

    def statistics(self, x: Tensor) -> Mapping[str, float]:
        return {"cells": len(self.sites.y)}

    @cached_property
    def _stored(self) -> Cells:
        return Cells(np.asarray(as_array(self.sites.x), np.float64), self.sites.y.cpu().numpy())

    @cached_property
    def _searched(self) -> Searched:
        return Searched(partial(search_sites, self.sites), self.box)
