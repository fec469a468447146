"""Whether one move δ of a region brings several rows, each `gap` + `normal`·δ + `curve`·‖δ‖², to 0 or below.

Given multipliers on the rows and on the ball, the least sum is found feature by feature, also among whole numbers.
If it is positive there is no such move, whatever proposed the multipliers. Where none do that, the box is halved.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from sepbench_verifiers.arrays import Floats
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.problems.problems import Outcome, Proved, Refuted, Unknown
from sepbench_verifiers.problems.regions import Regions

TOLERANCE = 1e-8
"""Of a row, as a share of its range."""
ROUNDS = 400
"""The most moves that are tried for one bound."""


class Case(NamedTuple):
    """A box that is halved at the move `edge` of a `feature`. If that is −1, multipliers exclude the box."""

    feature: int
    edge: float
    rows: Floats
    ball: float


class Space:
    """One region. A move costs Σ `cost`·|δ|^`power`, which the ball holds to 1."""

    def __init__(self, region: Regions) -> None:
        self.x, self.low, self.high = (each[0].cpu().numpy() for each in (region.x, region.low, region.high))
        self.whole = np.zeros(len(self.x), dtype=bool) if region.whole is None else region.whole.cpu().numpy()
        self.unit = np.ones_like(self.x) if region.unit is None else region.unit[0].cpu().numpy()
        self.power = region.norm.power
        self.cost = (not region.norm.is_box) / (self.unit * float(region.eps)) ** self.power

    def cheapest(self, slope: Floats, curve: Any, ball: Any, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The δ (..., d) in a box with the least `slope`·δ + `curve`·‖δ‖² + `ball`·(cost − 1), and that value."""
        kink, bend = (ball * self.cost * (self.power == each) for each in (1, 2))
        bend = bend + curve
        level = -np.sign(slope) * (np.abs(slope) - kink).clip(min=0) / (2 * np.maximum(bend, 1e-150))
        options = [np.where(self.whole, way(level), level) for way in (np.floor, np.ceil)[: 1 + self.whole.any()]]
        moves = np.clip(np.broadcast_arrays(*options, *([low, high, 0 * low] if np.any(bend < 0) else [])), low, high)
        values = (slope + bend * moves) * moves + kink * np.abs(moves)
        best: Floats = np.take_along_axis(moves, values.argmin(0)[None], 0)[0]
        return best, (values.min(0).sum(-1, keepdims=True) - ball)[..., 0]


class Rows:
    """Each row is known to within its `error`. A proof lists its cases depth first, the lower half first."""

    def __init__(self, space: Space, gap: Floats, normal: Floats, error: Floats, curve: Floats | float = 0.0) -> None:
        width = space.high - space.low
        scale = (np.abs(normal) @ width + np.abs(curve) * (width @ width) + np.abs(gap) + error).clip(min=1e-300)
        self.space, self.scale, self.doubt = space, scale, 2 * error / scale
        self.gap, self.normal, self.curve = (gap + error) / scale, normal / scale[:, None], curve / scale

    def decide(self) -> Steps[Outcome[list[Case]]]:
        space, root, undecided = self.space, list[Any](), False
        pending = [(space.low, space.high, np.zeros((1, len(space.x))), root)]
        while pending:
            low, high, moves, written = pending.pop()
            if isinstance(mixed := (yield from self._mixed(low, high, moves.clip(low, high))), Case):
                written.append(mixed)
                continue
            shares, moves = mixed
            rounded = np.where(space.whole, (mean := shares @ moves).round(), mean)
            for move in (rounded, *moves):
                if (self._values(move) <= 0).all():
                    return Refuted(torch.from_numpy(space.x + move))
            # The mean of a mixture is as good as the mixture, unless it is not whole or a row curves down.
            doubt = np.abs(mean - rounded) - self.curve.min(initial=0) * (shares @ (moves - mean) ** 2)
            if doubt[feature := int(doubt.argmax())] < TOLERANCE:
                undecided = True
                continue
            edge = min(np.floor(mean[feature]) + 0.5, high[feature] - 0.5) if space.whole[feature] else mean[feature]
            last, first = high.copy(), low.copy()
            last[feature], first[feature] = edge - space.whole[feature] / 2, edge + space.whole[feature] / 2
            written += [Case(feature, edge, 0 * self.gap, 0.0), [], []]
            pending += [(low, last, moves, written[1]), (first, high, moves, written[2])][
                :: 1 if rounded[feature] > edge else -1
            ]
        cases, nested = [], [root]
        while nested and not undecided:
            case, *halves = nested.pop()
            cases.append(case)
            nested += halves[::-1]
        return Unknown("rounding decides") if undecided else Proved(cases)

    def _mixed(self, low: Floats, high: Floats, given: Floats) -> Steps[tuple[Floats, Floats] | Case]:
        """The shares and the moves of the best mixture of moves in a box, unless multipliers exclude the box.

        A small linear program mixes the moves so far, and its multipliers give the next (Dantzig and Wolfe 1960).
        """
        import highspy

        solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        solver.setOptionValue("output_flag", False)
        rows, moves, endless = np.arange(len(self.gap) + 2, dtype=np.int32), list(given), highspy.kHighsInf
        limits = np.append(np.full(len(rows) - 1, -endless), 1), (rows == rows[-1]).astype(np.float64)
        solver.addRows(len(rows), *limits, 0, 0 * rows, rows[:0], np.zeros(0))
        solver.addCol(1, -endless, endless, len(rows) - 1, rows[:-1], -np.ones(len(rows) - 1))
        for _ in range(ROUNDS):
            for move in moves[solver.getNumCol() - 1 :]:
                solver.addCol(0, 0, endless, len(rows), rows, np.append(self._values(move), 1))
            solver.run()
            worst, *shares = (found := solver.getSolution()).col_value
            prices, ball = np.split(np.nan_to_num(-np.array(found.row_dual[:-1])).clip(0, 1), [-1])
            move, least = self.space.cheapest(prices @ self.normal, prices @ self.curve, ball, low, high)
            moves.append(move)
            yield 4e5 + 10 * self.normal.size
            if (bound := float(least + prices @ self.gap)) - prices @ self.doubt > TOLERANCE:
                return Case(-1, 0.0, prices / self.scale, float(ball[0]))
            if worst <= bound / 2 <= 0 or worst - bound < TOLERANCE:
                break
        used = np.flatnonzero(np.array(shares) > 0)
        return np.array(shares)[used], np.array(moves)[used]

    def _values(self, move: Floats) -> Floats:
        """Of the rows, and last of the ball."""
        rows = self.gap + self.normal @ move + self.curve * (move @ move)
        return np.append(rows, self.space.cost @ np.abs(move) ** self.space.power - 1)
