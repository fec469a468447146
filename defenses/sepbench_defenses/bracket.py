"""A search that proves some points safe and finds errors near others, run once for both purposes."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import sepbench


@dataclass(frozen=True)
class Bracket:
    """A proven `radius` (n,) float64, and a `candidate` error (n, d) float32, NaN where there is none."""

    radius: Tensor
    candidate: Tensor

    @classmethod
    def empty(cls, x: Tensor) -> "Bracket":
        return cls(x.new_zeros(len(x), dtype=torch.float64), torch.full_like(x, math.nan, dtype=torch.float32))


Search = Callable[[sepbench.Moves, Tensor, sepbench.Threat], Bracket]


@dataclass(eq=False)
class Searched:
    """`Certifier`, `Searchable` and `Aware` from one `search`. Candidates cost nothing for a certified point."""

    search: Search
    box: sepbench.Box | None
    _threat: sepbench.Threat | None = None
    _known: dict[bytes, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        return sepbench.Certificate(self._afresh(self._moves(x, threat), y, threat).radius)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        return self.search_within(self._moves(x, threat), y, threat)[1]

    def search_within(
        self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat
    ) -> tuple[sepbench.Certificate, Tensor]:
        keys, known, found = _keys(moves, y), self._memory(threat), Bracket.empty(moves.x)
        if new := [row for row, key in enumerate(keys) if key not in known]:
            self._afresh(moves[y.new_tensor(new)], y[new], threat)
        for row, key in enumerate(keys):
            found.radius[row], found.candidate[row] = known[key]
        return sepbench.Certificate(found.radius), found.candidate

    def _moves(self, x: Tensor, threat: sepbench.Threat) -> sepbench.Moves:
        return sepbench.Moves(x, threat.norm, self.box, threat.rules)

    def _afresh(self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
        found = self.search(moves, y, threat) if len(y) else Bracket.empty(moves.x)
        pairs = zip(found.radius.clone(), found.candidate, strict=True)
        self._memory(threat).update(zip(_keys(moves, y), pairs, strict=True))
        return found

    def _memory(self, threat: sepbench.Threat) -> dict[bytes, tuple[Tensor, Tensor]]:
        if threat != self._threat:
            self._threat, self._known = threat, {}
        return self._known


def _keys(moves: sepbench.Moves, y: Tensor) -> list[bytes]:
    parts = (part.detach().cpu().numpy() for part in (moves.x, y, moves.bounds) if part is not None)
    return [hashlib.sha256(b"".join(cell.tobytes() for cell in row)).digest() for row in zip(*parts, strict=True)]
