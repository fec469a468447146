"""The grid of ε for a job that names none, and the range of ε that float32 inputs can bear."""

import math
from dataclasses import replace

import torch

from sepbench.contracts.geometry import Threat
from sepbench.contracts.moves import Moves
from sepbench.contracts.task import Task
from sepbench.host.mapped import blocks

MOST_EPS = 1e30
_LEVELS = 5
_NEAR = 0.05
"""The share of pairs that count as near."""
_POINTS, _OTHERS, _VALUES = 64, 256, 2**26


def natural_grid(task: Task, norm: float) -> tuple[float, ...]:
    """Round values such as 0.01, 0.03 and 0.1, up to half the distance of near test points of different classes.

    It depends on the data alone, so that all the rows of a dataset share a table.
    """
    others = task.test[: max(2, min(_OTHERS, _VALUES // (_POINTS * task.dimension)))]
    threat = replace(Threat.of(norm, 0), rules=task.rules)
    moves = Moves.of(others[:_POINTS], threat, task.box)
    apart = torch.stack([moves.distance(moves.valid(x.expand_as(moves.x))) for x in others.x], 1)
    rivals = others.y[:_POINTS, None] != others.y
    sizes = (each[each > 0] for each in (apart[rivals], apart, moves.length(moves.x.double())))
    scale = next((float(each.quantile(_NEAR)) for each in sizes if len(each)), 1.0) / 2
    decade = math.floor(math.log10(scale))
    values = [float(f"{digit}e{power}") for power in range(decade - _LEVELS, decade + 1) for digit in (1, 3)]
    *lesser, top = [eps for eps in values if eps <= scale][-_LEVELS:]
    least = least_eps(Moves.of(task.test, threat, task.box))[0]
    return (*(eps for eps in lesser if eps >= least), top)


def least_eps(moves: Moves) -> tuple[float, int, float]:
    """The ε below which moves are lost in rounding, the feature that sets it, and its value there.

    Only cells that may move by fractions count.
    """
    found = [(0.0, 0, 0.0)]
    for part in (moves[rows] for rows in blocks(moves.x)):
        free = (part.limits[0] < part.limits[1]) & ~part.rules.mask("integers", part.x)
        sizes = (part.x if part.unit is None else part.x / part.unit).abs() * free
        row, feature = divmod(int(sizes.argmax()), sizes.shape[1])
        found.append((4 * torch.finfo(torch.float32).eps * float(sizes.max()), feature, float(part.x[row, feature])))
    return max(found)
