"""Convex programs over the moves open to one point. Each maximises a margin that a witness needs to be ≥ 0."""

from dataclasses import dataclass

import numpy as np

from sepbench_defenses.partition.arrays import Floats, Ints, length
from sepbench_defenses.partition.search.inquiry import Reach
from sepbench_verifiers.problems.norms import L1, L2

_TOLERANCE = 2e-6
"""How far below zero, in units of the reach, a margin must be: 20 times the solver's own tolerance."""


@dataclass(frozen=True)
class Outcome:
    """`impossible` is a proof. Otherwise `move` is the best found, if the solver found one."""

    impossible: bool
    move: Floats | None = None
    shortfall: float = 0.0
    """How much larger the relaxation took the squared change of z to be than it is."""


class _Program:
    """Variables: the move over ε, the change ζ of z over `unit`, a stand-in t for ‖ζ‖², and the margin."""

    def __init__(self, reach: Reach, row: int) -> None:
        self.reach, self.unit = reach, reach.radius(2)
        d, k, axes = reach.frame.inputs, reach.frame.dimension, reach.frame.axes
        self.low, self.high = (limit[row] / reach.eps for limit in reach.limits)
        self.move = np.arange(d)
        self.change = self.move if axes is None else d + np.arange(k)
        self.scale = reach.eps / self.unit if axes is None else 1.0
        """ζ is `scale` times the variables `change`."""
        self.square = self.change[-1:] + 1
        self.margin = self.square + 1
        self.size = self.margin[0] + 1 + np.arange(d if reach.norm == L1 else 0)
        """In ℓ1, a bound on the size of each coordinate of the move."""
        self.weights = reach.weights[row]
        self._entries: list[tuple[Ints, Ints, Floats]] = []
        self._bounds: list[Floats] = []
        self._cones: list[tuple[str, int]] = []

        if axes is not None:
            self.add("ZeroConeT", np.zeros(k), (self.move, axes * (reach.eps / self.unit)), (self.change, -np.ones(k)))
        for sign, limit in ((1, self.high), (-1, -self.low)):
            bound = np.flatnonzero((limit < 1) | reach.norm.is_box)
            self.at_most(limit[bound], (bound, np.full(len(bound), sign)))
            if len(self.size):
                self.at_most(np.zeros(d), (self.move, np.full(d, sign)), (self.size, -np.ones(d)))
        if len(self.size):
            self.at_most(np.ones(1), (self.size, self.weights[None]))
        self.at_most(np.ones(2), (np.r_[self.square, self.margin], np.ones(2)))

    def add(self, cone: str, bounds: Floats, *terms: tuple[Ints, Floats], skip: int = 0) -> None:
        """Require bounds − Σ terms to lie in `cone`. A vector of weights is a diagonal, `skip` rows down."""
        start = sum(size for _, size in self._cones)
        for columns, weights in terms:
            if weights.ndim == 1:
                self._entries.append((start + skip + np.arange(len(columns)), columns, weights))
            else:
                rows, places = np.nonzero(weights)
                self._entries.append((start + rows, columns[places], weights[rows, places]))
        if len(bounds):
            self._bounds.append(bounds)
            self._cones.append((cone, len(bounds)))

    def at_most(self, bounds: Floats, *terms: tuple[Ints, Floats]) -> None:
        self.add("NonnegativeConeT", bounds, *terms)

    def keep_in_l2_ball(self) -> None:
        """The other norms' balls are linear, and in every program."""
        if self.reach.norm == L2:
            self.add("SecondOrderConeT", np.r_[1.0, np.zeros(len(self.move))], (self.move, -self.weights), skip=1)

    def solve(self) -> Outcome:
        import clarabel
        from scipy import sparse

        rows, columns, weights = (np.concatenate(part) for part in zip(*self._entries, strict=True))
        bounds, count = np.concatenate(self._bounds), int(self.margin[0]) + 1 + len(self.size)
        cost = np.zeros(count)
        cost[self.margin] = -1
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.direct_solve_method = False, "qdldl"
        settings.tol_gap_abs = settings.tol_gap_rel = 1e-7
        matrix = sparse.csc_matrix((weights.astype(np.float64), (rows, columns)), shape=(len(bounds), count))
        cones = [getattr(clarabel, name)(size) for name, size in self._cones]
        solution = clarabel.DefaultSolver(
            sparse.csc_matrix((count, count)), cost, matrix, bounds, cones, settings
        ).solve()
        solved = solution.status == clarabel.SolverStatus.Solved
        if solved and min(solution.obj_val, solution.obj_val_dual) > _TOLERANCE + self.reach.tolerance / self.unit:
            return Outcome(impossible=True)
        best = np.array(solution.x)
        if not np.isfinite(best).all():
            return Outcome(impossible=False)
        shortfall = best[self.square[0]] - length(self.scale * best[self.change], 2) ** 2
        return Outcome(False, best[self.move] * self.reach.eps, float(shortfall) * self.unit**2)


def enter_cube(reach: Reach, row: int, low: Floats, high: Floats) -> Outcome:
    """Can z change by something between `low` and `high`? Exact."""
    program = _Program(reach, row)
    program.keep_in_l2_ball()
    program.at_most(np.zeros(1), (program.square, -np.ones(1)))
    for sign, bound in ((1, high), (-1, -low)):
        terms = (program.change, np.full(len(low), sign * program.scale)), (program.margin, np.ones((len(low), 1)))
        program.at_most(bound / program.unit, *terms)
    return program.solve()


def enter_carved(reach: Reach, row: int, inside: Floats, outside: Floats, radius: float) -> Outcome:
    """Can z change by a ζ that is in the ℓ2 balls about the rows of `inside`, and out of those about `outside`?

    With t = ‖ζ‖², being out of the ball about a is t − 2a·ζ + ‖a‖² ≥ R², which is linear in (ζ, t). The
    program lets t lie anywhere between ‖ζ‖² and a concave bound on it, so `impossible` is sound.
    """
    program = _Program(reach, row)
    k = reach.frame.dimension
    centres, scaled = np.concatenate([inside, outside]) / program.unit, radius / program.unit
    # Dividing by 2R turns a difference of squares into roughly a distance.
    signs = np.repeat([1.0, -1.0], [len(inside), len(outside)])[:, None] / (2 * scaled)
    program.at_most(
        signs[:, 0] * (scaled**2 - length(centres, 2) ** 2),
        (program.change, -2 * program.scale * signs * centres),
        (program.square, signs),
        (program.margin, np.ones_like(signs)),
    )
    # ‖ζ‖² ≤ t, written as ‖(t − 1, 2ζ)‖ ≤ t + 1.
    terms = (program.square, -np.ones((2, 1))), (program.change, np.full(k, -2 * program.scale))
    program.add("SecondOrderConeT", np.r_[1.0, -1.0, np.zeros(k)], *terms, skip=2)
    if reach.frame.axes is not None or reach.regions.unit is not None:  # Otherwise t ≤ 1 says as much.
        program.keep_in_l2_ball()
    # On an interval, a square lies below its chord.
    low, high, weight = program.low, program.high, (reach.eps / program.unit) ** 2
    if len(program.size):
        chords = (program.move, -weight * (high + low)[None] / 2), (program.size, -weight * (high - low)[None] / 2)
        program.at_most(np.zeros(1), (program.square, np.ones(1)), *chords)
    elif reach.norm.is_box or reach.regions.unit is not None:
        chord = program.move, -weight * (high + low)[None]
        program.at_most(np.array([-weight * low @ high]), (program.square, np.ones(1)), chord)
    if reach.frame.axes is not None:
        low, high = (bound[row] / program.unit for bound in reach.extent)
        program.at_most(np.array([-low @ high]), (program.square, np.ones(1)), (program.change, -(high + low)[None]))
    return program.solve()


def programs_allowed(reach: Reach) -> int:
    """How many programs one point may take at one ε. Their cost grows with the input's dimension."""
    return max(2, min(64, 4096 // reach.frame.inputs) // (1 if reach.norm == L2 and reach.frame.axes is None else 4))
