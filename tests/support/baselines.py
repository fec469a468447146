"""Small tasks for the baseline defenses, and the brute force that their certificates are held against."""

import math

import torch

import sepbench

NORMS = [1.0, 2.0, math.inf]


def blobs(d, classes=3, *, n=400, box=False, scale=1.0, shift=0.0, seed=0):
    """Overlapping Gaussian classes. With a box, many features lie on its faces."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % classes
    x = torch.rand(classes, d, generator=generator)[y] + 0.2 * torch.randn(n, d, generator=generator)
    x = x.clamp(0, 1) if box else x
    return sepbench.Task.from_arrays(x * scale + shift, y, box=sepbench.Box(shift, shift + scale) if box else None)


def correct_points(built, count):
    test = built.task.test
    return test[built.classifier(test.x) == test.y][:count]


def nearest_errors(classifier, points, reach, norm, box, steps):
    """Each point's distance to the nearest error on a dense grid around it, and the grid's resolution."""
    d = points.x.shape[1]
    grid = torch.cartesian_prod(*[torch.linspace(-reach, reach, steps)] * d)
    grid = grid[sepbench.length(grid, norm) <= reach]
    nearest = []
    for x, y in zip(points.x, points.y, strict=True):
        moved = x + grid if box is None else (x + grid).clamp(*sepbench.limits(x, box))
        nearest.append(sepbench.distance(moved, x, norm).where(classifier(moved) != y, math.inf).min())
    return torch.stack(nearest), 2 * reach / (steps - 1) * d ** (1 / norm)


def witness_distances(built, points):
    """The distance of each candidate that is a valid error, and infinity for the others."""
    threat, box = built.setting.threat, built.task.box
    nearest = torch.full((len(points),), math.inf, dtype=torch.float64)
    for found in built.classifier.candidates(points.x, points.y, threat).reshape(-1, *points.x.shape):
        found = found.where(found.isfinite(), points.x)
        valid = (built.classifier(found) != points.y) & (found == found.clamp(*sepbench.limits(points.x, box))).all(1)
        nearest = nearest.minimum(sepbench.distance(found, points.x, threat.norm).where(valid, math.inf))
    return nearest


def share_undecided(radius, distance, threat):
    """The widest bracket over the threat's ε."""
    return max(float(((radius < eps) & (distance > eps)).double().mean()) for eps in threat.eps)
