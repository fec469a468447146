"""Uniform points in a carved cell, by rejection from its ball or by hit-and-run (Appendix C)."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from sepbench_defenses.partition.arrays import Floats, distances, length, uniform_in_ball

Sampler: TypeAlias = Literal["rejection", "hit-and-run"]

_DRAWS = 512
_SLIVER_STEPS = 2
_MAX_STEPS = 256


@dataclass(frozen=True)
class CarvedCell:
    """The unit ℓp ball about the origin, less the unit balls about the rows of `earlier`."""

    earlier: Floats
    p: float

    def clearance(self, points: Floats) -> Floats:
        """Positive exactly inside the cell; elsewhere, minus the depth in the ball that is most in the way."""
        room: Floats = 1 - length(points, self.p)
        if not len(self.earlier):
            return room
        free: Floats = distances(self.earlier, points, self.p).min(0) - 1
        return np.where(room < 0, np.minimum(room, free), free)

    def sample(self, count: int, sampler: Sampler, rng: np.random.Generator) -> Floats:
        """(count, d) points, each uniform in the cell, that depend on the cell and `rng` alone.

        Rejection gives independent points. Where it finds too few, hit-and-run spreads out those it found.
        Where it finds none, hit-and-run starts from the result of a local search. If that fails too, the cell
        is empty or nearly so, and the points returned are those that came nearest to lying in it.
        """
        dimension = self.earlier.shape[1]
        found: Floats = np.empty((0, dimension))
        wanted = count if sampler == "rejection" else 1
        for draws in (3 * count, _DRAWS + 4 * count):
            points = uniform_in_ball(draws, dimension, self.p, rng)
            clearance = self.clearance(points)
            found = np.concatenate([found, points[clearance > 0]])[:wanted]
            if len(found) == wanted:
                break
        if len(found) == count and sampler == "rejection":
            return found
        if not len(found):
            points, clearance = self._climb(points, clearance, rng)
            found = points[clearance > 0]
            if not len(found):
                return points[np.argsort(-clearance, kind="stable")[:count]]
        steps = _SLIVER_STEPS if sampler == "rejection" else min(_MAX_STEPS, 16 + 4 * dimension)
        points = found[np.arange(count) % len(found)]
        for _ in range(steps):
            points = self.hit_and_run(points, rng)
        return points

    def hit_and_run(self, points: Floats, rng: np.random.Generator) -> Floats:
        """One step of each chain: along a random line, to a point in the parts of it that lie in the cell."""
        directions = rng.standard_normal(points.shape)
        directions /= length(directions, self.p)[:, None]
        along = self._on_chord if self.p == 2 else self._by_shrinking
        return points + along(points, directions, rng)[:, None] * directions

    def _on_chord(self, points: Floats, directions: Floats, rng: np.random.Generator) -> Floats:
        """A uniform draw from the ball's chord less the earlier balls' chords, all in closed form."""
        centres = np.concatenate([np.zeros_like(points[:1]), self.earlier])
        middle = directions @ centres.T - np.einsum("ij,ij->i", directions, points)[:, None]
        half = np.sqrt(np.maximum(middle**2 + 1 - distances(points, centres, 2) ** 2, 0))
        low, high = (middle - half)[:, :1], (middle + half)[:, :1]
        # Sorted separately, the k-th end and the next start bound a gap whenever they are in that order.
        ends = np.sort((middle + half)[:, 1:].clip(low, high), axis=1)
        starts = np.sort((middle - half)[:, 1:].clip(low, high), axis=1)
        gap_low, gap_high = np.hstack([low, ends]), np.hstack([starts, high])
        total = np.maximum(gap_high - gap_low, 0).cumsum(1)
        target = rng.random(len(points)) * total[:, -1]
        rows, gap = np.arange(len(points)), (total > target[:, None]).argmax(1)
        return np.where(total[:, -1] > 0, gap_high[rows, gap] - (total[rows, gap] - target), 0)

    def _by_shrinking(self, points: Floats, directions: Floats, rng: np.random.Generator) -> Floats:
        """Neal's (2003) shrinkage on the line, which keeps the uniform law and needs no closed form."""
        low = -4 * rng.random(len(points))
        high = low + 4
        steps, todo = np.zeros(len(points)), np.arange(len(points))
        for _ in range(32):
            trial = low[todo] + rng.random(len(todo)) * (high[todo] - low[todo])
            inside = self.clearance(points[todo] + trial[:, None] * directions[todo]) > 0
            steps[todo[inside]] = trial[inside]
            todo, trial = todo[~inside], trial[~inside]
            if not len(todo):
                break
            low[todo[trial < 0]], high[todo[trial > 0]] = trial[trial < 0], trial[trial > 0]
        return steps

    def _climb(self, points: Floats, clearance: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Add points drawn ever closer around the best so far, until one is in the cell or none can be."""
        dimension = points.shape[1]
        scale = min(0.5, 2 * len(points) ** (-1 / dimension))
        for _ in range(8):
            if not -scale < clearance.max() <= 0:
                break
            best = points[np.argsort(-clearance, kind="stable")[:4]]
            trials = best.repeat(32, axis=0) + scale * uniform_in_ball(32 * len(best), dimension, self.p, rng)
            points, clearance = np.concatenate([best, trials]), self.clearance(np.concatenate([best, trials]))
            scale /= 2.5
        return points, clearance
