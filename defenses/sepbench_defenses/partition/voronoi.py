"""The Voronoi partition of learned sites. This project's own extension of the paper."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

import sepbench
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.neighbours.window import Window
from sepbench_defenses.partition.arrays import Floats, Ints, blocks, uniform_in_ball
from sepbench_defenses.partition.frame import Frame

_DRAWS = 8


@dataclass(frozen=True)
class VoronoiCells:
    """A point belongs to the nearest of `sites` in ℓ2, as seen through `window`, and its key is that site's number.

    Cells may be unbounded, so Scheme B draws from the part of a cell that lies in a ball. Its centre in `means` and
    its radius in `spreads` are the mean and the root mean square distance of the cell's unlabeled points.
    """

    sites: Sites
    means: Floats
    spreads: Floats
    window: Window
    width: ClassVar[int] = 1
    stateful: ClassVar[bool] = False

    @classmethod
    def around(cls, sites: Floats, points: Floats, window: Window) -> "VoronoiCells":
        """The cells of those `sites` that are nearest to some of `points`. No point changes its cell."""
        nearest = [_numbered(sites)(_seen(points[rows], window)) for rows in blocks(len(points), points.shape[1])]
        used, cell = np.unique(torch.cat(nearest).numpy(), return_inverse=True)
        members = (points[cell == number] for number in range(len(used)))
        moments = [(own.mean(0, dtype=np.float64), own.var(0, dtype=np.float64).sum() ** 0.5) for own in members]
        means, spreads = map(np.array, zip(*moments, strict=True))
        return cls(_numbered(sites[used]), means, spreads, window)

    def locate(self, z: Floats) -> Ints:
        keys: Ints = self.sites(_seen(z, self.window)).numpy()[:, None]
        return keys

    def enclosure(self, key: Ints) -> tuple[Floats, float, float]:
        return self.means[key[0]], math.inf, 2.0

    def sample(self, key: Ints, count: int, rng: np.random.Generator) -> Floats:
        """By rejection. If no draw lands in a cell, its mean votes alone."""
        mean, found = self.means[key], self.means[:0]
        for _ in range(_DRAWS):
            points = mean + self.spreads[key] * uniform_in_ball(count, mean.shape[1], 2, rng)
            found = np.concatenate([found, points[self.locate(points)[:, 0] == key[0]]])
            if len(found) >= count:
                break
        return found[:count] if len(found) else mean

    def padding(self, z: Floats, frame: Frame, norm: float) -> Floats:
        sites, parts = self.sites.x, [np.empty(0)]
        apart = torch.cdist(sites, sites, p=sepbench.dual_norm(norm))
        for rows in blocks(len(z), len(sites)):
            squares = self.sites.distances(_seen(z[rows], self.window)).square()
            least, own = squares.min(1, keepdim=True)
            gaps = ((squares - least) / (2 * apart[own[:, 0]])).scatter(1, own, math.inf)
            parts.append(gaps.amin(1).numpy())
        return np.concatenate(parts)


def _seen(z: Floats, window: Window) -> torch.Tensor:
    return window(torch.from_numpy(z).double())


def _numbered(sites: Floats) -> Sites:
    return Sites(torch.from_numpy(sites).double(), torch.arange(len(sites)), 2.0)
