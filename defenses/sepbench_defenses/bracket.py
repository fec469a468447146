"""A search that proves some points safe and finds errors near others, run once for both purposes."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import sepbench


def room_around(x: Tensor, reach: float, box: sepbench.Box | None) -> tuple[Tensor, Tensor]:
    """The least and greatest step of each coordinate of `x`, within `reach` and the box. A step of 0 is allowed."""
    low, high = sepbench.limits(x, box)
    return (low - x).clamp(-reach, 0), (high - x).clamp(0, reach)


@dataclass(frozen=True)
class Bracket:
    """A proven `radius` (n,) float64, and a `candidate` error (n, d) float32, NaN where there is none."""

    radius: Tensor
    candidate: Tensor

    @classmethod
    def empty(cls, x: Tensor) -> "Bracket":
        return cls(x.new_zeros(len(x), dtype=torch.float64), torch.full_like(x, math.nan, dtype=torch.float32))


Search = Callable[[Tensor, Tensor, sepbench.Threat], Bracket]


@dataclass(eq=False)
class Searched:
    """`Certifier` and `Searchable` from one `search`. Candidates cost nothing for points that have been certified."""

    search: Search
    _threat: sepbench.Threat | None = None
    _known: dict[bytes, Tensor] = field(default_factory=dict)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        found = self.search(x, y, threat) if len(x) else Bracket.empty(x)
        self._memory(threat).update(zip(_keys(x, y), found.candidate, strict=True))
        return sepbench.Certificate(found.radius)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        keys, known = _keys(x, y), self._memory(threat)
        if new := [row for row, key in enumerate(keys) if key not in known]:
            self.certify(x[new], y[new], threat)
        return torch.stack([known[key] for key in keys]) if keys else torch.empty_like(x)

    def _memory(self, threat: sepbench.Threat) -> dict[bytes, Tensor]:
        if threat != self._threat:
            self._threat, self._known = threat, {}
        return self._known


def _keys(x: Tensor, y: Tensor) -> list[bytes]:
    rows = zip(x.detach().cpu().numpy(), y.cpu().numpy(), strict=True)
    return [hashlib.sha256(row.tobytes() + label.tobytes()).digest() for row, label in rows]
