"""The nearest-neighbour rule, and the bound that the triangle inequality puts on its radius."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import sepbench
from sepbench_verifiers.problems.norms import L2, Norm

BLOCK = 2**19
"""Distances held at once."""
TREE_DIMENSION = 8


@dataclass(frozen=True)
class Sites:
    """Labelled points, float64 (m, d). A query gets the label of the nearest in ℓ`norm`, whatever its batch."""

    x: Tensor
    y: Tensor
    norm: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.y[self.nearest(x.detach())]

    def nearest(self, x: Tensor) -> Tensor:
        """(n,): the number of each row's nearest site."""
        if x.shape[1] > TREE_DIMENSION and not Norm(self.norm).is_box:
            return torch.cat([self._order(part).argmin(1) for part in x.split(self.rows_at_once)])
        tree, features = self._tree
        return torch.from_numpy(tree.query(x.cpu()[:, features].numpy(), p=self.norm)[1]).to(x.device)

    @property
    def euclidean(self) -> bool:
        """Whether distances come from a matrix product, and cells are polyhedra."""
        return self.norm == L2

    @property
    def rows_at_once(self) -> int:
        return max(32, BLOCK // len(self.x))

    def distances(self, x: Tensor) -> Tensor:
        """(n, m) float64, within `tolerance`."""
        if not self.euclidean:
            return self._order(x)
        return (self._order(x) + (x - self._centre).square().sum(1, keepdim=True)).clamp_(min=0).sqrt_()

    def harmless(self, y: Tensor, target: int | None) -> Tensor:
        """(n, m): the sites whose label is no error for a point of label `y` (n,)."""
        return self.y == y[:, None] if target is None else (self.y != target).expand(len(y), -1)

    def radius(self, x: Tensor, y: Tensor, norm: float) -> Tensor:
        """(n,): (d_other − d_own)/2, from the distances to the nearest site of another class and of class `y`."""
        own = torch.full_like(y, math.inf, dtype=torch.float64)
        other = own.clone()
        for label, sites in self._classes.items():
            nearest = sepbench.distance(x, sites.x[sites.nearest(x)], norm)
            own, other = nearest.where(y == label, own), nearest.minimum(other).where(y != label, other)
        return ((other - own) / 2 - self.tolerance(x, own)).clamp(min=0)

    def holds(self, low: Tensor, high: Tensor, y: Tensor) -> Tensor:
        """(n,): whether one site of class `y` is nearer to all of a box than any other class's is to any of it."""
        safe = torch.zeros_like(y, dtype=torch.bool)
        for rows in torch.arange(len(y), device=y.device).split(max(1, BLOCK // self.x.numel())):
            middle, half = (low[rows] + high[rows]) / 2, (high[rows] - low[rows])[:, None] / 2
            apart, own = (self.x - middle[:, None]).abs(), self.y == y[rows, None]
            farthest = sepbench.length(apart + half, self.norm).where(own, math.inf).amin(1)
            nearest = sepbench.length((apart - half).clamp(min=0), self.norm).where(~own, math.inf).amin(1)
            safe[rows] = farthest + 1e-12 * (farthest + sepbench.length(middle, self.norm)) < nearest
        return safe

    def tolerance(self, x: Tensor, within: Tensor | float) -> Tensor:
        """(n,): more than float64 loses in distances of about `within` from `x`. In ℓ2 that is half of the digits."""
        return (1e-7 if self.euclidean else 1e-12) * (sepbench.length(x - self._centre, self.norm) + within)

    def _order(self, x: Tensor) -> Tensor:
        """(n, m) values that rise with distance."""
        if not self.euclidean:
            return torch.cdist(x.double(), self.x, p=self.norm)
        sizes, centred = self._centred
        return torch.addmm(sizes, x - self._centre, centred, alpha=-2)

    @cached_property
    def _centre(self) -> Tensor:
        """A median: no outlier moves it, and data on a binary grid stays on the grid, so its ties stay exact."""
        return self.x[:: max(1, len(self.x) // 128)].cpu().median(0).values.to(self.x.device)

    @cached_property
    def _centred(self) -> tuple[Tensor, Tensor]:
        centred = self.x - self._centre
        return centred.square().sum(1), centred.T.contiguous()

    @cached_property
    def _tree(self) -> tuple[Any, Tensor]:
        """A k-d tree, and its order of features. An ℓ∞ distance is abandoned early if the widest come first."""
        from scipy.spatial import KDTree

        features = self.x.cpu().var(0, correction=0).argsort(descending=True, stable=True)
        return KDTree(self.x.cpu()[:, features].numpy()), features

    @cached_property
    def _classes(self) -> dict[int, "Sites"]:
        return {c: Sites(self.x[self.y == c], self.y[self.y == c], self.norm) for c in self.y.unique().tolist()}
