"""A classification task: its splits, its domain, and what is known about it in closed form."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.division import TEST_SHARE, Division, as_array, label_array
from sepbench.contracts.domain import Bounds, Domain, PerChannel
from sepbench.contracts.errors import InputError
from sepbench.contracts.overlap import refuse_overlap
from sepbench.contracts.own_rows import OwnRows
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.rules import PLAIN, Rules
from sepbench.contracts.schema import Schema
from sepbench.host.mapped import blocks, mapped_zeros

_IN_MEMORY = 2**22
"""Images with more values than this are kept in a file."""


def digest_of(*tensors: Tensor) -> str:
    """A hash of the shapes and contents of `tensors`."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        for rows in blocks(tensor := torch.atleast_1d(tensor)):
            digest.update(tensor[rows].cpu().contiguous().numpy().reshape(-1).data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Split:
    """Points `x` (n, d) with their labels `y` (n,) int64."""

    x: Tensor
    y: Tensor
    bounds: Tensor | None = None
    """(n, 2, d): the ends of each point's own box, if the threat model has such boxes."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Tensor) -> "Split":
        return Split(self.x[rows], self.y[rows], None if self.bounds is None else self.bounds[rows])

    def to(self, device: torch.device | str) -> "Split":
        return Split(self.x.to(device), self.y.to(device), None if self.bounds is None else self.bounds.to(device))


@dataclass(frozen=True)
class Task:
    """What a dataset plugin returns. `Task.from_arrays` builds one from raw arrays.

    Inputs are flat float32. A run scores the first points of `test`, so they should not be sorted by class.
    Test points for a model that is already trained come alone: the other splits then have no rows.
    """

    train: Split
    validation: Split
    test: Split
    unlabeled: Tensor
    class_names: tuple[str, ...]
    box: Box | None = None
    shape: tuple[int, ...] | None = None
    """The shape of one input before flattening, (channels, height, width) for images."""
    units: str = "the data's own units"
    """What ε is measured in, as the leaderboard prints it."""
    model: str = "mlp"
    """The model to use when none is named."""
    own_model: Classifier | None = None
    """A base model that is part of the task's definition; the model `own` returns it."""
    closed_form: Callable[[float, float], float | None] | None = None
    """Maps (norm, ε) to the distribution's S(2ε), or to None where that is unknown."""
    rows: Split | None = None
    """What `sepbench separation` measures in place of `test`: all rows of a file, at their own precision."""
    facts: Mapping[str, float] = field(default_factory=dict)
    """Figures about how the data came out, kept in each record."""
    index: Tensor | None = None
    """For each test point, its row in the user's data, from 0. None stands for its place in `test`."""
    schema: Schema = field(default_factory=Schema)
    """The user's columns, units and layout, and the way from features back to them."""
    notes: tuple[str, ...] = ()
    """Sentences on how the user's data was read, which each command prints."""
    warnings: tuple[str, ...] = ()
    """Sentences on what may make the results mislead, which each command prints."""
    own: OwnRows | None = field(default=None, repr=False)
    """The test points' values as the user gave them, unless `test.x` holds those."""
    test_split: Literal["defined", "given", "drawn"] = "defined"
    """Whether the test points are part of the task's definition, were given by the user, or were drawn by sepbench."""
    split_seed: int | None = None
    """The seed of the `Division` that ordered the test points, if one did."""
    class_orders: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Other orders in which a model may have been taught the classes, each under the name of what sorts them so."""
    declared: Rules = PLAIN
    """What the user has said of the threat model. `declare` sets it, and `rules` completes it."""
    framing: Literal["own", "default", "processor"] = "own"
    """Who scaled and cropped the images: the user, if anyone; sepbench, unasked; or a model's image processor."""

    def __post_init__(self) -> None:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        for name, x in ({name: split.x for name, split in splits.items()} | {"unlabeled": self.unlabeled}).items():
            if x.ndim != 2 or x.dtype != torch.float32 or x.shape[1] != self.test.x.shape[-1]:
                raise InputError(f"{name}: inputs must be float32 of shape (n, d), got {x.dtype} {tuple(x.shape)}.")
            # A split may be empty: a file too small to split still has a separation. `require_splits` guards runs.
            for rows in blocks(x) if name != "unlabeled" or x is not self.train.x else ():
                self._check_values(name, x[rows])
        for name, split in splits.items():
            if split.y.dtype != torch.int64 or split.y.shape != split.x.shape[:1]:
                raise InputError(f"{name}: labels must be int64, one for each input.")
            if ((split.y < 0) | (split.y >= self.classes)).any():
                raise InputError(f"{name}: labels must lie in 0..{self.classes - 1}.")
        if not self.test_only and len(self.train.y.unique()) < 2:
            raise InputError("labels: the training data has a single class; at least two are needed.")

    def _check_values(self, name: str, x: Tensor) -> None:
        low, high = (float(bound) for bound in torch.aminmax(x))
        if not math.isfinite(low - high):
            raise InputError(f"{name}: inputs hold NaN, or a value too large for float32.")
        if self.box is None:
            return
        ends = self.box.ends(x)
        if ends[0].ndim and len(ends[0]) != x.shape[1]:
            raise InputError(f"box: has ranges for {len(ends[0])} features, and the data has {x.shape[1]}.")
        spans = x if ends[0].ndim else x.new_tensor([low, high])
        if (spans < ends[0]).count_nonzero() or (spans > ends[1]).count_nonzero():
            raise InputError(f"{name}: inputs span [{low:g}, {high:g}], outside the declared box.")

    def require_splits(self) -> None:
        """Refuse a task that has too few rows to train, tune and test on, or whose test rows are training rows."""
        for name in ("test",) if self.test_only else ("validation", "test", "unlabeled"):
            if not len(getattr(self, name)):
                raise InputError(f"too few rows: the {name} split is empty.")
        if self.test_split != "defined" and not self.test_only:
            refuse_overlap([self.train.x, self.validation.x], self.test.x, drawn=self.test_split == "drawn")

    def require_own_test(self, who: str) -> None:
        """Refuse to score `who`, a model that was trained elsewhere, on test rows that were drawn here."""
        if self.test_split == "drawn":
            raise InputError(
                f"{who} is already trained, and may have seen the test rows, which sepbench drew from the data. Give a "
                "file of unseen rows, as in data.csv:test=all; or give them apart, as test=FILE for a table, x_test "
                "and y_test for arrays, or a test/ folder. If it was trained on sepbench.load_task(DATASET).train, "
                "give the model trained_on=train."
            )

    def values(self, x: Tensor, points: Tensor | None = None) -> NDArray[np.float64]:
        """The features `x` (m, d) in the user's units. A cell that stands for one of the test data's is that, exactly.

        `points` (m,) are the places in `test` that the rows came from. They only tell apart values that float32 merges.
        """
        values = self.schema.written(x)
        return values if self.own is None else self.own.restore(x, values, points)

    def rows_of(self, x: Tensor, points: Tensor | None = None) -> Any:
        """`values` in the form that the user gave: a DataFrame, or an array with their layout and missing cells."""
        rows = self.schema.unflatten(self.values(x, points))
        return (
            rows.reshape(len(x), *self.shape) if self.shape and not (self.schema.shape or self.schema.table) else rows
        )

    def cautions(self, points: int) -> tuple[str, ...]:
        """`warnings`, and one more if the test points are sorted by class and the first `points` miss a class."""
        y = self.test.y
        held, scored = len(y.unique()), len(y[:points].unique())
        if scored == held or int((y[1:] != y[:-1]).sum()) >= held:
            return self.warnings
        return (
            *self.warnings,
            f"The test points are sorted by class, and the first {points:,} hold {scored} of the {held} classes. "
            f"Shuffle them, or score them all with --points {len(y)}.",
        )

    @property
    def test_only(self) -> bool:
        """Whether there is nothing to train on."""
        return not len(self.train)

    @property
    def labelled(self) -> Split:
        """Every labelled point, once: `rows` where that holds them all, and else the three splits joined."""
        splits = list({id(split): split for split in (self.train, self.validation, self.test) if len(split)}.values())
        if self.rows is not None and len(self.rows) == sum(map(len, splits)):
            return self.rows
        if len(splits) == 1:
            return splits[0]
        return Split(torch.cat([split.x for split in splits]), torch.cat([split.y for split in splits]))

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def dimension(self) -> int:
        return self.test.x.shape[1]

    @cached_property
    def rules(self) -> Rules:
        """The threat model's rules. Witnesses keep a column of whole numbers whole, unless it was declared real."""
        free = {*self.schema.whole} - {*self.declared.reals, *(self.box.fixed if self.box else ())}
        rules = replace(self.declared, whole=tuple(sorted({*free, *self.declared.integers})))
        if rules.plain or self.schema.shift is None or self.schema.spread is None:
            return rules
        return replace(rules, shift=tuple(self.schema.shift.tolist()), spread=tuple(self.schema.spread.tolist()))

    @cached_property
    def digest(self) -> str:
        """A hash of the data."""
        splits = (self.train, self.validation, self.test)
        return digest_of(self.unlabeled, *(tensor for split in splits for tensor in (split.x, split.y)))

    def to(self, device: torch.device | str) -> "Task":
        """The same task with its splits on `device`."""
        if self.test.x.device == torch.device(device):
            return self
        splits = {name: getattr(self, name).to(device) for name in ("train", "validation", "test", "unlabeled")}
        return replace(self, **splits)

    @classmethod
    def from_arrays(
        cls,
        x: ArrayLike | Tensor | None = None,
        y: ArrayLike | Tensor | None = None,
        x_test: ArrayLike | Tensor | None = None,
        y_test: ArrayLike | Tensor | None = None,
        *,
        seed: int = 0,
        test_share: float = TEST_SHARE,
        box: Bounds = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        **details: Any,
    ) -> "Task":
        """Check, flatten and split arrays or DataFrames, as `Division.of` does. `details` are further fields of `Task`.

        Of each class, 30% is held out for testing unless `x_test` is given, and 20% of the rest for validation.
        `x_test` keeps its order, and may come without `x`, for a model that is already trained.
        `box`, `mean` and `std` are as `Domain.of` takes them.
        """
        parts, table = {}, _schema_of_tables([rows for rows in (x, x_test) if rows is not None])
        for names, (points, labels) in {("x", "y"): (x, y), ("x_test", "y_test"): (x_test, y_test)}.items():
            if points is not None and labels is not None:
                parts[names[0]] = checked_arrays(table.flatten(points) if table else points, labels, names)[0]
            elif points is not None or labels is not None:
                raise InputError(f"{names[0]} and {names[1]}: give both or neither.")
        shapes = [points.shape[1:] for points in parts.values()]
        if not shapes:
            raise InputError("x: there is no data.")
        if shapes[0] != shapes[-1]:
            raise InputError(f"x_test: a row has shape {shapes[-1]}, but a row of x has {shapes[0]}.")
        division = Division.of(y, y_test, seed=seed, test_share=test_share)
        inputs = np.concatenate(list(parts.values()))
        schema = details.pop("schema", None) or table or Schema.of_array(inputs, division.train)
        values, shape = inputs if table else schema.flatten(inputs), details.pop("shape", shapes[0])
        domain = Domain.of(values, shape, schema, box, mean, std)
        return cls.of_values(values, division, domain, **details)

    @classmethod
    def of_values(cls, values: NDArray[Any], division: Division, domain: Domain, **details: Any) -> "Task":
        """The task on `values` (n, d), which are in the user's units and order. `details` are further fields."""
        large = len(domain.shape) > 1 and values.size > _IN_MEMORY
        x, order = (mapped_zeros if large else torch.empty)(values.shape, dtype=torch.float32), division.order
        for block in blocks(x):
            np.copyto(x[block].numpy(), domain.features(values.take(order[block], 0)), "unsafe")
        own = OwnRows.of(x[len(x) - len(division.test) :], values, division.test)
        fields = domain.fields | {"own": own, "notes": (*details.pop("notes", ()), *domain.notes)}
        if not large:
            fields["rows"] = Split(torch.from_numpy(domain.features(values)), torch.from_numpy(division.labels))
        return cls.divided(x, division, **(fields | details))

    @classmethod
    def divided(cls, x: Tensor, division: Division, **details: Any) -> "Task":
        """The task whose splits are views of `x` (n, d), which holds the rows in `division.order`. Nothing is copied.

        The training inputs double as the unlabeled data.
        """
        rows = Split(x, torch.from_numpy(division.labels[division.order]))
        first, second = len(division.train), len(division.train) + len(division.validation)
        train, schema = rows[:first], details.pop("schema", Schema())
        fields = {
            "unlabeled": train.x,
            "class_names": division.class_names,
            "rows": rows,
            "index": torch.from_numpy(division.index),
            "schema": replace(schema, labels=schema.labels or division.classes),
            "test_split": "drawn" if division.drawn else "given",
            "split_seed": division.seed,
        }
        return cls(train, rows[first:second], rows[second:], **(fields | details))


def _schema_of_tables(parts: list[Any]) -> Schema | None:
    """That of their rows together, if all are DataFrames."""
    if not (parts and all(hasattr(part, "iloc") and part.ndim == 2 for part in parts)):
        return None
    import pandas as pd

    return Schema.of(pd.concat(parts))


def checked_arrays(
    x: ArrayLike | Tensor, y: ArrayLike | Tensor, names: tuple[str, str] = ("x", "y")
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Inputs (n, ...), as `checked_inputs` gives them, and labels (n,); or an `InputError` naming the fault."""
    inputs, labels = checked_inputs(x, names[0]), label_array(y, names[1])
    if len(labels) != len(inputs):
        raise InputError(f"{names[1]}: needs one label for each of the {len(inputs)} rows, got shape {labels.shape}.")
    return inputs, labels


def checked_inputs(x: ArrayLike | Tensor, name: str = "x") -> NDArray[Any]:
    """Inputs (n, ...) as float32 or float64. None is infinite, and only flat rows may hold NaN."""
    try:
        inputs = as_array(x)
    except ValueError:
        raise InputError(f"{name}: its rows differ in shape.") from None
    if inputs.dtype.kind not in "buif":
        hint = " Give a sparse matrix as its toarray()." * hasattr(x, "toarray")
        raise InputError(f"{name}: values must be real numbers, got {inputs.dtype}.{hint}")
    if inputs.ndim == 0 or inputs.size == 0:
        raise InputError(f"{name}: there is no data.")
    inputs = inputs.astype(np.float32 if np.can_cast(inputs.dtype, np.float32) else np.float64, copy=False)
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    if (bad := np.isinf(inputs) if inputs.ndim == 2 else ~np.isfinite(inputs)).any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        raise InputError(f"{name}[{', '.join(map(str, place))}] is {'NaN' if np.isnan(inputs[place]) else 'infinite'}.")
    return inputs
