"""A search that proves some points safe and finds errors near others, run once for both purposes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

import sepbench


def room_around(x: Tensor, reach: float | Tensor, box: sepbench.Box | None) -> tuple[Tensor, Tensor]:
    """The least and greatest step of each coordinate of float64 `x`, within `reach` and the box."""
    low, high = (-math.inf, math.inf) if box is None else (box.low, box.high)
    return (low - x).clamp(min=-reach), (high - x).clamp(max=reach)


@dataclass(frozen=True)
class Findings:
    """A proven `radius` (n,) float64, and a `candidate` error (n, d) float32, NaN where there is none."""

    radius: Tensor
    candidate: Tensor

    @classmethod
    def empty(cls, x: Tensor) -> "Findings":
        return cls(x.new_zeros(len(x), dtype=torch.float64), torch.full_like(x, math.nan, dtype=torch.float32))


Search = Callable[[Tensor, Tensor, sepbench.Threat], Findings]


@dataclass(eq=False)
class Searcher:
    """`Certifier` and `Searchable` from one `search`. Candidates for points just certified cost nothing."""

    search: Search
    _threat: sepbench.Threat | None = None
    _known: dict[tuple[bytes, int], Tensor] = field(default_factory=dict)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        found = self.search(x, y, threat) if len(x) else Findings.empty(x)
        self._threat, self._known = threat, dict(zip(_keys(x, y), found.candidate, strict=True))
        return sepbench.Certificate(found.radius)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        keys = _keys(x, y)
        if not (self._threat and _alike(self._threat, threat) and all(key in self._known for key in keys)):
            self.certify(x, y, threat)
        return torch.stack([self._known[key] for key in keys]) if keys else torch.empty_like(x)


def _alike(certified: sepbench.Threat, attacked: sepbench.Threat) -> bool:
    """The harness has each ε certified a hair larger than it has it attacked."""
    if certified.norm != attacked.norm or len(certified.eps) != len(attacked.eps):
        return False
    return all(eps <= larger <= 1.001 * eps for larger, eps in zip(certified.eps, attacked.eps, strict=True))


def _keys(x: Tensor, y: Tensor) -> list[tuple[bytes, int]]:
    return [(row.tobytes(), label) for row, label in zip(x.detach().cpu().numpy(), y.tolist(), strict=True)]
