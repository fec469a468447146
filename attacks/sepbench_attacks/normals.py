"""Corrects a guess at the decision boundary's normal, from labels alone.

Each round asks about noise at the boundary that is orthogonal to the guess, so that the answers speak only of what the
guess still lacks. On a plane, k answers in d dimensions multiply sin² of the angle between guess and truth by
about d/(d + 2k/π).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sepbench_attacks.probe import Probe, pick

_ROUNDS, _GROUP = 40, 25
_FIRST_SINE2 = 0.75
_LEAST_TANGENT = 0.35
"""A curved boundary is never learnt exactly, so corrections stay at least this large."""
_NOISE, _FARTHEST = 0.3, 8.0
"""The ℓ2 length of the noise, and of the longest way to the boundary, in units of a move of ε."""


def queries(dimension: int) -> int:
    """What `correct` can use for one point."""
    return (_ROUNDS + 3) * _round(dimension)


def correct(probe: Probe, guesses: Tensor, eps: float) -> Tensor:
    """(n, d) errors within `eps`, or NaN. It begins with that of the `guesses` (k ≤ 3, n, d) which leads nearest."""
    best, rows, d = probe.nothing(), torch.arange(len(probe), device=probe.x.device), probe.dimension
    rounds = min(_ROUNDS, probe.budget // _round(d) - len(guesses))
    if rounds < 1:
        return best
    guesses = normalize(guesses.float(), dim=-1)
    normal = pick(guesses, torch.stack([_Edge(probe, each, eps).gap for each in guesses]).argmin(0))
    told, sine2 = 2 * _samples(d) / math.pi, _FIRST_SINE2
    for turn in range(rounds):
        edge, tangent = _Edge(probe[rows], normal, eps), math.sqrt(sine2 / (1 - sine2))
        best[rows] = edge.error
        # A point goes on while the angle that is left could explain its gap.
        going = edge.error[:, 0].isnan() & (edge.gap < 0.25 + 1.5 * tangent**2)
        if turn == rounds - 1 or not going.any():
            break
        lacking = edge.lacking(going, probe.normal(_samples(d), "normals", turn).sign())
        weight = max(tangent, _LEAST_TANGENT) * math.sqrt(told * _samples(d)) / (d + told)
        rows, normal = rows[going], normalize(normal[going] + weight * lacking, dim=1)
        sine2 *= d / (d + told)
    return best


class _Edge:
    """The best move of ε for each `normal` (n, d), and the boundary that lies beyond it along that normal.

    Attributes:
        error: (n, d) the moved point if it is an error, or NaN.
        gap: (n,) the way left to the boundary, as a share of the way made; infinite if none was met.
    """

    def __init__(self, probe: Probe, normal: Tensor, eps: float) -> None:
        move = probe.steepest(normal, eps)
        self.probe, self.normal, self.start = probe, normal, probe.within(probe.x + move, eps)
        self.error = probe.first(self.start[None])
        size = move.norm(dim=1, keepdim=True)
        self.spread = _NOISE * size / math.sqrt(probe.dimension)
        # The noise needs room on both sides, or the box would bias it.
        low, high = probe.moves.limits
        margin = self.spread.minimum((high - low) / 2)
        self.low, self.high = low + margin, high - margin
        near, self.way = -size, _FARTHEST * size
        for _ in range(_bisections(probe.dimension)):
            middle = (near + self.way) / 2
            wrong = probe.wrong(probe.valid(self._at(middle)))[:, None]
            near, self.way = near.where(wrong, middle), middle.where(wrong, self.way)
        gap = self.way[:, 0] / (normal * move).sum(1)
        self.gap = gap.where(self.way[:, 0] < _FARTHEST * size[:, 0], math.inf)

    def lacking(self, rows: Tensor, signs: Tensor) -> Tensor:
        """(m, d) for the chosen `rows`: the mean of the noise `signs` (k, d), each counted ±1 by its answer."""
        probe, normal, spread, way = self.probe[rows], self.normal[rows], self.spread[rows], self.way[rows]
        groups = []
        for group in signs.split(_GROUP):
            noise = group[:, None] - (group @ normal.T)[..., None] * normal
            groups.append(probe.wrong(probe.valid(self._at(way, rows) + spread * noise)).float())
            way = way - spread * (groups[-1].mean(0) - 0.5)[:, None]  # An answer tells most where it is a toss-up.
        votes = torch.cat(groups)
        mean = 2 * (votes - votes.mean(0)).T @ signs / len(signs)
        return mean - normal * (mean * normal).sum(1, keepdim=True)

    def _at(self, way: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return torch.addcmul(self.start[rows], way, self.normal[rows]).clamp(self.low[rows], self.high[rows])


def _samples(dimension: int) -> int:
    return _GROUP * min(16, math.ceil(dimension / (4 * _GROUP)))


def _bisections(dimension: int) -> int:
    return math.ceil(math.log2(256 * math.sqrt(dimension)))


def _round(dimension: int) -> int:
    return 1 + _bisections(dimension) + _samples(dimension)
