"""A task's features as its user knows them: by name, in their layout and in their units."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.box import limits
from sepbench.contracts.division import as_array
from sepbench.contracts.errors import InputError, suggest
from sepbench.contracts.geometry import parse_eps
from sepbench.contracts.rules import Rules
from sepbench.contracts.task import Task, digest_of

EVERY = "*"
"""In a list of features, it stands for all that may move."""
_NAMED = 8
"""The most names that a sentence lists."""


class Features:
    """Finds the features that a declaration means, and names features in sentences."""

    def __init__(self, task: Task) -> None:
        self.task, schema, d = task, task.schema, task.dimension
        self.shape = schema.shape or task.shape or (d,)
        self.names: Sequence[Hashable] = range(d)
        self.starts: Sequence[int] = range(d)
        """The feature of each name."""
        self.numbers: Sequence[int] = range(d)
        if schema.columns:
            self.names, self.starts = schema.names, [column.features.start for column in schema.columns]
            self.numbers = [column.features.start for column in schema.columns if column.kind == "number"]
            self.shape = schema.shape or (len(self.names),)
        elif schema.channels_last:
            self.starts = np.moveaxis(np.arange(d).reshape(self.shape[-1], *self.shape[:-1]), 0, -1).ravel().tolist()
        elif len(schema.captions) == d:
            self.names = schema.captions
        fixed = {*(task.box.fixed if task.box else ())}
        self.movable = [place for place in self.numbers if place not in fixed]

    def places(self, who: str, given: Any) -> tuple[int, ...]:
        """The features that a list of names, one name, or a mask with the shape of an input stands for."""
        if given is None:
            return ()
        names = np.array(given.tolist() if hasattr(given, "tolist") else _as_list(given), dtype=object).ravel()
        if len(names) and all(isinstance(name, bool | np.bool_) for name in names):
            chosen = self.by_feature(who, np.array(names, dtype=float).reshape(np.shape(given)), 0.0)
            return tuple(place for place in self.movable if chosen[place])
        return tuple(self.movable if EVERY in list(names) else sorted({*self._find(who, names)} & {*self.movable}))

    def _find(self, who: str, names: Iterable[Hashable]) -> Iterable[int]:
        """To give a fixed number a unit, or to call it whole, changes nothing. To give it a direction is a mistake."""
        known = dict(zip(map(str, self.names), self.starts, strict=True))
        movable = {*(self.movable if who in ("increase", "decrease") else self.numbers)}
        if not self.task.schema.table:
            known = {str(number): start for number, start in enumerate(self.starts)} | known
        for name in names:
            if str(name) not in known and isinstance(self.names[0], int) and not self.task.schema.table:
                raise InputError(f"{who}: for an array, give places from 0 to {len(self.names) - 1}, got {name!r}.")
            if str(name) not in known:
                raise InputError(f"{who}: there is no column {name!r}. {suggest(str(name), map(str, self.names))}")
            if (place := known[str(name)]) not in movable:
                kind = "fixed" if place in self.numbers else "a category or a flag"
                raise InputError(f"{who}: {name!r} is {kind}, and no attack may move it.")
            yield place

    def by_feature(self, who: str, given: NDArray[Any], rest: object) -> NDArray[Any]:
        """(d,) from an array that broadcasts to one input, or has a value for each of its cells or channels."""
        if len(self.shape) == 3 and given.shape == self.shape[:1] != self.shape[-1:]:
            given = given[:, None, None]
        try:
            cells = given if given.shape == (len(self.starts),) else np.broadcast_to(given, self.shape)
        except ValueError:
            raise InputError(f"{who}: has shape {given.shape}, and an input has {tuple(self.shape)}.") from None
        features = np.full(self.task.dimension, rest, dtype=given.dtype)
        features[list(self.starts)] = cells.ravel()
        return features

    def units(self, given: Any) -> tuple[tuple[float, ...], tuple[int, ...]]:
        """`Rules.unit` and `Rules.percent`. A feature that is not named keeps the unit that it has without any."""
        if given is None or (isinstance(given, Mapping) and not given):
            return (), ()
        if isinstance(given, Mapping) or hasattr(given, "iloc"):
            named = dict(zip(self._find("unit", dict(given)), dict(given).values(), strict=True))
        else:
            each = self.by_feature("unit", np.array(given.tolist() if hasattr(given, "tolist") else given, object), 1)
            named = {place: each[place] for place in self.movable}
        spread = self.task.schema.spread
        unit = [1.0] * self.task.dimension if spread is None else spread.tolist()
        percent = [place for place, value in named.items() if str(value).strip().endswith("%")]
        for place, value in named.items():
            try:
                unit[place] = parse_eps(value.strip().removesuffix("%") if isinstance(value, str) else value)
            except InputError:
                unit[place] = math.nan
            if not 0 <= unit[place] < math.inf:
                name = self.listed([place])
                raise InputError(f"unit: {name} needs a positive number, or a share such as 5%, got {value!r}.")
        return tuple(unit), tuple(sorted(percent))

    def require_whole(self, places: Sequence[int]) -> None:
        schema = self.task.schema
        if doubtful := sorted({*places} - {*schema.whole}):
            x = self.task.test.x.cpu()
            values = schema.unscale(x.double()).numpy()
            broken = (schema.scale(values.round()).astype(np.float32) != x.numpy())[:, doubtful]
            if broken.any():
                row, column = np.argwhere(broken)[0]
                name, value = self.listed([doubtful[column]]), values[row, doubtful[column]]
                raise InputError(f"integers: {name} holds {value:g}, which is not a whole number.")

    def bounds(self, box: Any) -> Tensor:
        """(n, 2, d) features from (low, high). Cells that cannot move need no bounds."""
        if not isinstance(box, tuple | list) or len(box) != 2:
            raise InputError("box: give (low, high), with a row for each point.")
        x = self.task.test.x
        ends = [self.task.schema.scale(self._rows(end, rest)) for end, rest in zip(box, (-np.inf, np.inf), strict=True)]
        low, high = (torch.from_numpy(end).to(x) for end in ends)
        still = torch.eq(*limits(x, self.task.box))
        low, high = x.where(still, low), x.where(still, high)
        if len(outside := (~((low <= x) & (x <= high))).nonzero()):
            row, place = outside[0].tolist()
            row = row if self.task.index is None else int(self.task.index[row])
            raise InputError(f"box: row {row} lies outside its own box, at {self.listed([place])}.")
        return torch.stack([low, high], 1)

    def _rows(self, end: Any, rest: float) -> NDArray[np.float64]:
        n, rows = len(self.task.test), np.full(self.task.test.x.shape, rest)
        try:
            if hasattr(end, "columns") and self.task.schema.table:
                numbers = end.select_dtypes("number")
                known = dict(zip(self.names, self.starts, strict=True))
                if unknown := [name for name in numbers.columns if name not in known]:
                    raise InputError(f"box: there is no column {unknown[0]!r}.")
                rows[:, [known[name] for name in numbers.columns]] = numbers.to_numpy(np.float64, na_value=rest)
            else:
                given = as_array(end)
                cells = given if given.shape in ((n, len(self.starts)), (n * len(self.starts),)) else None
                cells = np.broadcast_to(given, (n, *self.shape)) if cells is None else cells
                rows[:, list(self.starts)] = cells.reshape(n, -1)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError(f"box: has shape {tuple(np.shape(end))}, and the points {(n, *self.shape)}.") from None
        return rows

    def listed(self, places: Sequence[int]) -> str:
        """A few names, or else their number and a checksum."""
        if len(places) > _NAMED:
            every = list(places) == self.movable
            return "all features" if every else f"{len(places)} features ({digest_of(torch.tensor(places))[:6]})"
        names = [self.names[self.starts.index(place)] if place in self.starts else place for place in places]
        texts = [name if isinstance(name, str) else f"feature {name}" for name in names]
        return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))

    def steps(self, rules: Rules) -> str:
        """As in "income by 500, age by 5% and the rest by 1"."""
        groups: dict[str, list[int]] = {}
        usual, percent = rules.spread or [1.0] * len(rules.unit), {*rules.percent}
        for place in self.movable:
            size = f"{rules.unit[place]:.12g}{'%' * (place in percent)}"
            scaled = rules.spread and rules.unit[place] == usual[place] and place not in percent
            groups.setdefault("one scaled unit" if scaled else size, []).append(place)
        if len(groups) > _NAMED:
            mark = digest_of(torch.tensor([*rules.unit, *rules.percent], dtype=torch.float64))[:6]
            return f"each feature by a unit of its own ({mark})"
        *named, (last, places) = sorted(groups.items(), key=lambda group: len(group[1])) or [("1", [])]
        rest = "the others" if named and len(places) > _NAMED else self.listed(places)
        return ", ".join([*(f"{self.listed(places)} by {size}" for size, places in named), f"{rest} by {last}"])


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
