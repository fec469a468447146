"""The classifiers of `voronoi`. Its cells are few, so all vote at once, which leaves a nearest-site rule."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.bracket import Searched
from sepbench_defenses.neighbours.committee import Committee
from sepbench_defenses.neighbours.other_norms import search_sites
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.neighbours.windowed import Windowed
from sepbench_defenses.partition.assembly import Electorate
from sepbench_defenses.partition.classifier import as_array
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.proofs import proofs_of, windowed_proofs
from sepbench_defenses.partition.voronoi import VoronoiCells
from sepbench_verifiers.cells import Cells


def voted(partition: VoronoiCells, electorate: Electorate, setting: sepbench.Setting) -> "VoronoiSmoothing":
    labels = electorate.voters.labelling(partition, electorate.seed)(np.arange(len(partition.means))[:, None])
    sites = Sites(partition.sites.x.to(setting.device), torch.from_numpy(labels).to(setting.device), 2.0)
    kind = OpenSmoothing if partition.window.open else WindowedSmoothing
    return kind(partition, sites, setting.box, electorate.chosen)


@dataclass(frozen=True)
class VoronoiSmoothing(ABC):
    """`sites` are those of `partition`, each with the label that its cell voted for."""

    partition: VoronoiCells
    sites: Sites
    box: sepbench.Box | None
    tuned: Mapping[str, float | int | str]

    def __call__(self, x: Tensor) -> Tensor:
        cells = self.cells(x)
        return self.sites.y[cells].where(cells >= 0, sepbench.ABSTAIN)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        return self._searched.certify(x, y, threat)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        return self._searched.candidates(x, y, threat)

    def cells(self, x: Tensor) -> Tensor:
        """An input that holds a NaN or an infinity is in no cell."""
        finite = x.isfinite().all(1)
        seen = self.partition.window(x.detach().where(finite[:, None], 0).double())
        return self.sites.nearest(seen).where(finite, -1)

    def padding(self, x: Tensor, norm: float) -> Tensor:
        return torch.from_numpy(self.partition.padding(as_array(x), Frame(x.shape[1]), norm)).to(x.device)

    def chosen(self) -> Mapping[str, float | int | str]:
        return self.tuned

    def statistics(self, x: Tensor) -> Mapping[str, float]:
        return {"cells": len(self.sites.y)}

    @cached_property
    @abstractmethod
    def _searched(self) -> Searched: ...


class OpenSmoothing(VoronoiSmoothing):
    """Its search is exact in ℓ2, and knows all the rules of a threat."""

    def search_within(
        self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat
    ) -> tuple[sepbench.Certificate, Tensor]:
        return self._searched.search_within(moves, y, threat)

    def proofs(self, query: sepbench.Query) -> sepbench.Proofs:
        return proofs_of(self._stored, query)

    @cached_property
    def _stored(self) -> Cells:
        return Cells(np.asarray(as_array(self.sites.x), np.float64), self.sites.y.cpu().numpy())

    @cached_property
    def _searched(self) -> Searched:
        return Searched(partial(search_sites, self.sites), self.box)


class WindowedSmoothing(VoronoiSmoothing):
    def proofs(self, query: sepbench.Query) -> sepbench.Proofs:
        return windowed_proofs(self._rule, query)

    @cached_property
    def _rule(self) -> Windowed:
        return Windowed(self.sites, self.partition.window)

    @cached_property
    def _searched(self) -> Searched:
        return Searched(self._rule.search, self.box)


@dataclass(frozen=True)
class CommitteeSmoothing:
    """Several partitions, each with the votes of its own cells, that answer as a `Committee`."""

    committee: Committee
    searched: Searched
    tuned: Mapping[str, float | int | str]

    @classmethod
    def of(cls, members: Sequence[VoronoiSmoothing]) -> "CommitteeSmoothing":
        committee = Committee.of([member.sites for member in members], members[0].partition.window)
        return cls(committee, Searched(committee.search, members[0].box), members[0].tuned)

    def __call__(self, x: Tensor) -> Tensor:
        finite = x.isfinite().all(1)
        return self.committee(x.detach().where(finite[:, None], 0)).where(finite, sepbench.ABSTAIN)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        return self.searched.certify(x, y, threat)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        return self.searched.candidates(x, y, threat)

    def chosen(self) -> Mapping[str, float | int | str]:
        return self.tuned

    def statistics(self, x: Tensor) -> Mapping[str, float]:
        return {"cells": int(self.committee.filled.sum())}
