"""Settles which inputs are valid, and what ε is measured in. For images, that is pixels within their range."""

import math
from collections.abc import Collection, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.division import as_array
from sepbench.contracts.errors import InputError
from sepbench.contracts.schema import Column, Schema, is_whole
from sepbench.host.mapped import blocks

End: TypeAlias = float | ArrayLike | Tensor
Bounds: TypeAlias = Box | tuple[End, End] | Literal["none"] | None
"""None is the default for the data. "none" and (−∞, ∞) ask for no bounds."""
PerChannel: TypeAlias = End | None

BOUNDS_IMAGES = ContextVar("bounds_images", default=True)
"""False while the data of an earlier release's record is read, which may be by a plugin that cannot be told."""
CHANNELS = (1, 3, 4)
_FEWEST_PIXELS = 64
_SLACK = 1e-3
"""The share of the pixels' range that normalising in half precision may have lost."""


@dataclass(frozen=True)
class Domain:
    """The `box` of a task's features, the `schema` that leads to them, and the `shape` of one input."""

    shape: tuple[int, ...]
    schema: Schema
    box: Box | None = None
    pixels: float | None = None
    """The brightest value of a pixel, 1 or 255, if the features were normalised images."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        values: NDArray[Any],
        shape: tuple[int, ...],
        schema: Schema,
        box: Bounds = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        ranges: Mapping[Hashable, tuple[float, float]] | None = None,
        fixed: Collection[int] = (),
        *,
        bounded: bool = False,
    ) -> "Domain":
        """For `values` (n, d) in the user's units, which are rows of `shape`.

        `box` bounds the features, and `ranges` the columns, in the user's units. An array's columns are numbered
        from 0, and those in `fixed` never move.

        Images in [0, 1], or of whole numbers up to 255, get that box by default, and other images are refused
        unless they are `bounded` in another way. Flat rows are images only if they show 8-bit pixels.
        With `mean` and `std`, the values are (pixel − mean) / std, and the features are the pixels.
        """
        shape = (values.shape[1],) if schema.columns else tuple(shape)
        if mean is not None or std is not None:
            domain = cls._normalised(values, shape, schema, box, mean, std)
        elif box is None and sum(side > 1 for side in shape) > 1 and BOUNDS_IMAGES.get():
            domain = cls._of_images(values, shape, schema, bounded=bounded or bool(ranges))
        elif box is None and _are_8_bit(values) and BOUNDS_IMAGES.get():
            domain = cls._of_images(values, shape, schema, bounded=True)
        else:
            domain = cls(shape, schema, _declared(box, shape))
        columns, still = schema.columns, set(fixed)
        if not columns and (ranges or still):
            columns = tuple(Column(i, "number", range(i, i + 1), None, False) for i in range(values.shape[1]))
        columns = tuple(replace(column, fixed=True) if column.name in still else column for column in columns)
        return replace(domain, box=replace(domain.schema, columns=columns).box(ranges, domain.box))

    @classmethod
    def _of_images(cls, values: NDArray[Any], shape: tuple[int, ...], schema: Schema, *, bounded: bool) -> "Domain":
        low, high = _span(values)
        if low >= 0 and (high <= 1 or (high <= 255 and all(is_whole(values[rows]) for rows in blocks(values)))):
            top = 1 if high <= 1 else 255
            note = f"The inputs are images, and attacks keep their pixels in [0, {top}]; box=none lifts that."
            black, white = (schema.scale(np.array(float(end))) for end in (0, top))
            return cls(shape, schema, Box(black, white), notes=(note,))
        if not bounded and (_has_channels(shape) or _has_levels(values)):
            raise InputError(
                f"the images span [{low:.4g}, {high:.4g}], so their pixels' range is unknown. If they are normalised, "
                "give mean= and std=, and ε is then in pixels. Otherwise give their range as box=, and ε is in their "
                'own units; box="none" lets attacks give a pixel any value.'
            )
        return cls(shape, schema)

    @classmethod
    def _normalised(
        cls,
        values: NDArray[Any],
        shape: tuple[int, ...],
        schema: Schema,
        box: Bounds,
        mean: PerChannel,
        std: PerChannel,
    ) -> "Domain":
        if mean is None or std is None:
            raise InputError("mean and std: give both or neither.")
        if schema.columns or schema.scales:
            raise InputError("mean and std are for images that have no missing cell, and take no other scaling.")
        centre, width = per_feature(mean, shape, "mean"), per_feature(std, shape, "std")
        if not (np.isfinite(centre).all() and (np.isfinite(width) & (width > 0)).all()):
            raise InputError("mean and std: give finite numbers, with std above 0.")
        schema = replace(schema, shift=torch.from_numpy(-centre / width), spread=torch.from_numpy(1 / width), whole=())
        low, high = _span(values, schema)
        top = 255 if centre.max() > 1 or width.max() > 1 else 1
        if low < -_SLACK * top or high > (1 + _SLACK) * top:
            raise InputError(
                f"mean and std: with these the pixels would span [{low:.4g}, {high:.4g}], not [0, {top}]. "
                "Give those that made the images, as (pixel − mean) / std."
            )
        return cls(shape, schema, Box(0, top) if box is None else _declared(box, shape), top)

    def features(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of `values` (n, d), at their own precision or better."""
        x = self.schema.scale(values)
        return x if self.pixels is None else x.clip(0, self.pixels)

    @property
    def fields(self) -> dict[str, Any]:
        """What it settles of a `Task`."""
        units = {} if self.pixels is None else {"units": f"pixel values in [0, {self.pixels}], before normalisation"}
        return {"shape": self.shape, "schema": self.schema, "box": self.box, "notes": self.notes} | units


def per_feature(given: End, shape: tuple[int, ...], who: str) -> NDArray[np.float64]:
    """(d,), from one number, or one for each feature, or one for each channel of an image."""
    numbers = as_array(given).astype(np.float64).ravel()
    if len(numbers) == math.prod(shape):
        return numbers
    if len(numbers) == 1 or (len(shape) > 1 and len(numbers) in (shape[0], shape[-1])):
        view = (-1, *[1] * (len(shape) - 1)) if len(numbers) == shape[0] else (-1,)
        return np.broadcast_to(numbers.reshape(view), shape).flatten()
    raise InputError(f"{who}: has values for {len(numbers)} features, and an input has shape {shape}.")


def _declared(box: Bounds, shape: tuple[int, ...]) -> Box | None:
    if box is None or (isinstance(box, str) and box == "none"):
        return None
    if isinstance(box, Box):
        if not isinstance(box.low, Tensor):
            return box
        return Box(per_feature(box.low, shape, "box"), per_feature(box.high, shape, "box"), box.fixed, box.missing)
    if isinstance(box, str) or not hasattr(box, "__len__") or len(box) != 2:
        raise InputError('box: give (low, high), a sepbench.Box, or "none".')
    try:
        low, high = (as_array(end).astype(np.float64) for end in box)
    except (TypeError, ValueError):
        raise InputError("box: give two numbers, or two arrays with a number for each feature.") from None
    if (low == -math.inf).all() and (high == math.inf).all():
        return None
    if low.ndim == high.ndim == 0 and np.isfinite([low, high]).all():
        return Box(low, high)
    return Box(per_feature(low, shape, "box"), per_feature(high, shape, "box"))


def _span(values: NDArray[Any], schema: Schema | None = None) -> tuple[float, float]:
    """The least and the greatest of `values`, or of their features under `schema`."""
    parts = (schema.scale(values[rows]) if schema else values[rows] for rows in blocks(values))
    ends = np.array([(part.min(), part.max()) for part in parts])
    return float(ends.min()), float(ends.max())


def _has_channels(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and any(channels in CHANNELS and min(sides) > 1 for channels, *sides in (shape, shape[::-1]))


def _are_8_bit(values: NDArray[Any]) -> bool:
    """Whether wide rows hold whole numbers that stop at 255 in several columns, or steps of 1/255 and none coarser."""
    sample = values[: 1 + 2**18 // values.shape[1]].astype(np.float64)
    if values.shape[1] < _FEWEST_PIXELS or not 0 <= sample.min() <= sample.max() <= 255:
        return False
    if sample.max() > 1:
        return is_whole(sample) and (sample == 255).any(0).sum() > 2
    levels = (255 * sample).round()
    return bool(abs(255 * sample - levels).max() < 1e-3 and np.gcd.reduce(levels.astype(int), None) == 1)


def _has_levels(values: NDArray[Any]) -> bool:
    """Whether they take no more values than 8-bit pixels do. Rows of two axes may otherwise be sequences."""
    sample = values[: 1 + 2**16 // values.shape[1]]
    return len(np.unique(sample)) <= min(256, sample.size // 4)
