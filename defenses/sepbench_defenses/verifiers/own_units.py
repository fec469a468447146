"""A query as a fitted estimator sees it: in its own columns, units and classes, around the user's own rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_verifiers.arrays import Bools, Floats, Ints
from sepbench_verifiers.estimators.pipeline import Fitted, Rescaling, links
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.problems.conditions import Conditions, Inequality
from sepbench_verifiers.problems.regions import Regions

CLOSE = 1e-3
"""An error this near to a radius, relatively, is searched on. Data on a grid puts many there."""

Copy = TypeVar("Copy")


@dataclass(frozen=True, eq=False)
class OwnUnits:
    """Column j of the estimator's input is `feature[j]`·`spread[j]` + `shift[j]`, or no number if that is −1.

    If the estimator takes scaled features and some are whole, a `rescaling` comes first, so that whole numbers stay so.
    """

    target: sepbench.Target
    query: sepbench.Query
    source: Any
    feature: Ints
    shift: Floats
    spread: Floats
    rescaling: Rescaling | None = None

    @classmethod
    def of(
        cls, target: sepbench.Target, query: sepbench.Query, knows: Callable[[Any], object], wanted: str
    ) -> "OwnUnits":
        """For an estimator whose last step `knows` accepts. `wanted` names what it accepts."""
        source: Any = None if target.model is None else target.model.source
        if not all(hasattr(source, name) for name in ("estimator", "inputs", "features")):
            raise sepbench.NotApplicable(f"the classifier is not {wanted}")
        if not knows(final := links(source.estimator)[-1]):
            raise sepbench.NotApplicable(f"{type(final).__name__} is not {wanted}")
        feature = np.array([-1 if each is None else each for each in source.features], dtype=np.int64)
        if len(set(feature[feature >= 0])) < (feature >= 0).sum():
            raise sepbench.NotApplicable("the estimator reads a feature twice")
        own = cls(target, query, source, feature, np.asarray(source.shift), np.asarray(source.spread))
        shift, spread = (
            own.columns(query.rules.values(name, query.x), neutral) for name, neutral in (("shift", 0), ("spread", 1))
        )
        if query.rules.integers and query.rules.spread and (own.spread == 1).all() and not own.shift.any():
            return replace(
                own, shift=shift, spread=spread, rescaling=Rescaling(feature >= 0, shift, spread, source.dtype)
            )
        return own

    def copy(self, make: Callable[[Fitted], Copy]) -> Copy:
        """What `make` reads from the estimator, once for each set of movable columns."""
        if self._key not in self.target.notes:
            try:
                self.target.notes[self._key] = make(self.fitted)
            except Unsupported as refusal:
                raise self.refused(str(refusal)) from None
        if isinstance(known := self.target.notes[self._key], str):
            raise sepbench.NotApplicable(known)
        return known  # type: ignore[no-any-return]

    def refused(self, reason: str) -> sepbench.NotApplicable:
        """A copy that is once refused proves nothing more."""
        self.target.notes[self._key] = reason
        return sepbench.NotApplicable(reason)

    @property
    def _key(self) -> object:
        return OwnUnits, self.fitted.movable.tobytes(), self.rescaling is None

    @property
    def sample(self) -> Tensor:
        """(1, d). It is the same for every query, and so then is what is read with its help."""
        return self.target.points.x[:1].to(self.query.x)

    @cached_property
    def fitted(self) -> Fitted:
        chain: list[Any] = [*filter(None, [self.rescaling]), *links(self.source.estimator)]
        *steps, final = chain
        fixed = np.isin(self.feature, [-1, *(self.query.box.fixed if self.query.box else ())])
        if (unit := self.query.rules.values("unit", self.query.x)).eq(0).any():
            fixed |= self.columns(unit, 0) == 0
        return Fitted(final, tuple(steps), self.rows_at(self.sample), self.feature >= 0, ~fixed)

    def columns(self, features: Tensor, otherwise: float = 0.0) -> Floats:
        """(..., columns) from (..., d)."""
        return np.where(self.feature >= 0, features.double().cpu().numpy()[..., self.feature], otherwise)

    def rows_at(self, x: Tensor) -> Any:
        rows = self.source.inputs(x)
        if self.rescaling is None:
            return rows
        values = self.columns(x) * self.spread + self.shift
        nearly_whole = self.whole & (np.abs(values - values.round()) <= 2.0**-23 * np.abs(values - self.shift))
        return self.rescaling.rewritten(rows, np.where(nearly_whole, values.round(), values))

    @cached_property
    def rows(self) -> Any:
        return self.rows_at(self.query.x)

    @cached_property
    def values(self) -> Floats:
        """(n, columns): the points' true values."""
        return self.fitted.values(self.rows)

    @cached_property
    def whole(self) -> Bools:
        return self.columns(self.query.rules.mask("integers", self.query.x)) > 0

    @cached_property
    def _ends(self) -> tuple[Floats, Floats]:
        """The limits of each cell. They were rounded to float32, so they take in every value that rounds to them."""
        x, ends = self.query.x, []
        for end, way in zip(self.query.moves.limits, (-1, 1), strict=True):
            wider = end.double() + (end.nextafter(x.new_tensor(way * math.inf)).double() - end).nan_to_num(0) * 0.499999
            ends.append(
                np.where(self.columns(end != x) > 0, self.columns(wider) * self.spread + self.shift, self.values)
            )
        return ends[0], ends[1]

    @cached_property
    def free(self) -> Bools:
        """(n, columns): the cells that may move."""
        return self._ends[0] < self._ends[1]

    @cached_property
    def _unit(self) -> Floats:
        unit = self.query.moves.unit
        return self.spread * (np.ones_like(self.values) if unit is None else self.columns(unit, 1))

    @cached_property
    def blur(self) -> Tensor:
        """(n,) from each true row to its float32 features. A radius around the row, less this, holds around both."""
        apart = (self.columns(self.query.x) * self.spread + self.shift - self.values) * self.free / self._unit
        return self.query.norm.length(torch.from_numpy(apart)).to(self.query.lower)

    def regions(self, eps: Tensor, points: slice | Ints = slice(None)) -> Regions:
        x, least, most, unit = (torch.from_numpy(each[points]) for each in (self.values, *self._ends, self._unit))
        whole = torch.from_numpy(self.whole) if self.whole.any() else None
        return Regions.around(x, eps.cpu(), self.query.norm, least, most, unit, whole)

    def conditions(self, points: slice = slice(None), *, first_wins: bool = False) -> Conditions:
        """Another class is the answer, or the target is. With `first_wins`, a tie goes to the earlier class."""
        labels, goal = list(self.source.labels), self.query.target

        def beats(rival: int, other: int) -> Inequality:
            return Inequality({other: 1.0, rival: -1.0}, strict=first_wins and other < rival)

        def clauses(own: int) -> list[list[Inequality]]:
            rivals = [at for at, label in enumerate(labels) if label != labels[own] and goal in (None, label)]
            others = [] if goal is None else [at for at in range(len(labels)) if at != own]
            return [[beats(rival, other) for other in (own, *others) if other != rival] for rival in rivals]

        return Conditions.of([clauses(labels.index(y)) for y in self.query.y[points].tolist()])

    def features(self, values: Floats, points: Ints) -> Tensor:
        """The float32 features that have moved from the `points` at least as far as `values`, within the limits."""
        x, numeric, way = self.query.x[points], self.feature >= 0, np.sign(values - self.values[points])

        def spread_out(cells: Floats, otherwise: Tensor) -> Tensor:
            wide = otherwise.clone()
            wide[:, self.feature[numeric]] = torch.from_numpy(cells[:, numeric]).to(wide)
            return wide

        moved = spread_out(np.where(way != 0, (values - self.shift) / self.spread, self.columns(x)), x)
        for _ in range(3):
            short = (self.fitted.values(self.rows_at(moved)) - values) * way < 0
            if not short.any():
                break
            step = spread_out(way * short, torch.zeros_like(x))
            moved = moved.nextafter(step * math.inf).where(step != 0, moved)
        return moved.clamp(*(end[points] for end in self.query.moves.limits))

    def samples(self) -> tuple[Tensor, Ints]:
        """The points, and two random inputs in the largest ball of each; and the point that each belongs to."""
        query, moves, generator = self.query, self.query.moves, torch.Generator().manual_seed(0)
        eps = query.goals[-1]
        steps = query.norm.sample(2 * len(query), query.x.shape[1], generator).to(eps).view(2, *query.x.shape)
        inputs = moves.shrink(query.x + steps * eps[:, None] * (1 if moves.unit is None else moves.unit), eps)
        return torch.cat([query.x, *inputs]), np.tile(np.arange(len(query)), 3)

    def answers(self, x: Tensor) -> Ints:
        """The original's own labels."""
        assert self.target.model is not None
        return np.asarray(self.target.model(x).cpu().numpy(), dtype=np.int64)

    def differs(self, x: Tensor, scores: Floats, error: Floats | float) -> bool:
        """Whether the original answers any of `x` with a class that cannot be the highest of `scores` ± `error`."""
        possible = scores + error >= (scores - error).max(1, keepdims=True)
        return not (possible & (np.array(self.source.labels) == self.answers(x)[:, None])).any(1).all()

    def radii(self, proved: Tensor, points: slice = slice(None)) -> Tensor:
        """Radii `proved` around the true rows, less the `blur`. A goal that was met with its `blur` is kept exactly."""
        blur, goals = self.blur[points], self.query.goals[:, points]
        proved = proved.to(blur)
        return (proved - blur).maximum(goals.where(goals + blur <= proved, 0).amax(0))
