"""Walks up the threat's ε, and hands the points still standing to the search that suits the partition."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import sepbench
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.constancy import Constancy
from sepbench_defenses.partition.arrays import Floats, Ints, blocks
from sepbench_defenses.partition.cells import Carved, Partition
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.schemes import CellLabels
from sepbench_defenses.partition.search.cubes import search_cubes
from sepbench_defenses.partition.search.inquiry import Inquiry, Reach
from sepbench_defenses.partition.search.regions import search_regions, solve_regions
from sepbench_defenses.partition.search.subdivision import subdivide

_SUBDIVIDE_FIRST = 3
_SUBDIVIDE_LAST = 6
_FLOAT32_SPAN = 2.0**129


@dataclass(frozen=True)
class Searcher:
    partition: Partition
    labels: CellLabels
    frame: Frame
    predict: Callable[[Floats], Ints]
    constancy: Callable[[], Constancy | None]
    """The base model's proof, if its answers in a cell are all that the cell's label depends on."""
    logits: sepbench.Logits | None

    def search(self, moves: sepbench.Moves, y: Ints, threat: sepbench.Threat, *, thorough: bool) -> Bracket:
        """The largest ε of the threat at which each label is proven, and an error at the least where one is found.

        A search that is not `thorough` is as sound, but gives up sooner and seeks no witnesses.
        """
        x, widest = moves.x.double().numpy(), moves.widest.numpy()
        standing = self.predict(x) == y
        radius, witness = np.zeros(len(x)), np.where(standing[:, None], np.nan, x)
        # This ε already reaches every float32 input, and a far larger one would overflow the geometry.
        everywhere = _FLOAT32_SPAN * self.frame.inputs
        for eps, scale in itertools.product(filter(None, threat.eps), np.unique(widest)):
            todo = np.flatnonzero(standing & (widest == scale))
            for part in blocks(len(todo), 4096 if self.frame.dimension <= 128 else 16384):
                rows = todo[part]
                reach = Reach(moves[torch.from_numpy(rows)], min(eps, everywhere / scale), self.frame)
                may_abstain = threat.rejection == "allowed" or threat.rules.target is not None
                inquiry = Inquiry(reach, y[rows], self.predict, thorough=thorough, may_abstain=may_abstain)
                self._decide(inquiry)
                radius[rows[inquiry.safe]], witness[rows] = eps, inquiry.witness
                standing[rows] = ~inquiry.broken if thorough else inquiry.safe
        return Bracket(torch.from_numpy(radius), torch.from_numpy(witness).float())

    def _decide(self, inquiry: Inquiry) -> None:
        partition, reach = self.partition, inquiry.reach
        if isinstance(partition, Cubes):
            search_cubes(inquiry, partition, self.labels, self.constancy, self.logits)
            return
        assert isinstance(partition, Carved)
        near = partition.nearby(reach.z, reach.radius(partition.p) + 2 * reach.tolerance + 2e-11 * partition.radius)
        if reach.dimension <= _SUBDIVIDE_FIRST:
            subdivide(inquiry, partition, near, self.labels)
            if not inquiry.thorough:
                return
        for around in search_regions(inquiry, partition, near, self.labels):
            if partition.p == 2:
                solve_regions(inquiry, partition.radius, around)
        if _SUBDIVIDE_FIRST < reach.dimension <= _SUBDIVIDE_LAST and inquiry.thorough:
            subdivide(inquiry, partition, near, self.labels)
