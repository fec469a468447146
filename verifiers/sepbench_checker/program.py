"""A network as layers of neurons h = f(z), and the backward pass that bounds a linear function of them.

The variables v are the input and every neuron's h. Each z is a bias, plus a row of weights times earlier variables.
To bound t·v from below, go through the layers from the last. A neuron's term is c·h, and for any ν at all

    c·h = (c·f(z) − ν·z) + ν·z ≥ (the least of c·f(z) − ν·z on the range of z) + ν·z,

where ν·z passes on to earlier variables. What is left is a linear function of the input. A proof only suggests ν.
Arrays have a row for each variable or neuron, and a column for each bound that is being worked out.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from sepbench_checker.files import require
from sepbench_checker.regions import Region
from sepbench_checker.rounding import LARGEST, SLACK, TINY, Array, dot

BLOCK = 2**19
"""Coefficients that are held at once."""
CURVES = {"Tanh": (0.0, 1.0), "Sigmoid": (0.5, 0.5)}
"""Each is offset + scale·tanh(scale·z). NumPy's tanh is taken to be right to 2⁻³⁵."""


@dataclass(frozen=True, eq=False)
class Layer:
    """z = `weight`·v[`reads`] + `bias`, and its h are v[`own`]. The last layer is the output, and has no `function`.

    `size` and `bias_size` are the sums of the sizes of the terms that were added up to make each weight and bias.
    """

    function: str
    own: slice
    reads: slice
    weight: Any
    size: Any
    bias: Array
    bias_size: Array

    @classmethod
    def of(cls, function: str, start: int, weight: Any, size: Any, bias: Array, bias_size: Array) -> "Layer":
        """From sparse matrices, which are cut to the variables in use, and made dense where that is faster."""
        reads = slice(int(size.indices.min(initial=start - 1)), int(size.indices.max(initial=0)) + 1)
        weight, size = weight[:, reads], size[:, reads]
        if 10 * size.nnz > size.shape[0] * size.shape[1]:
            weight, size = weight.toarray(), size.toarray()
        return cls(function, slice(start, start + len(bias)), reads, weight, size, bias, bias_size)

    @cached_property
    def magnitude(self) -> Any:
        return abs(self.weight)

    def error(self, sizes: Array) -> Array:
        """What each z may be off by, and what rounding may cost for each unit of ν, where |v| ≤ `sizes`."""
        return SLACK * (self.size @ sizes[self.reads] + self.bias_size) + TINY  # type: ignore[no-any-return]

    def image(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The range of h, given that of z."""
        if self.function not in CURVES:
            return (low.clip(0), high.clip(0)) if self.function else (low, high)
        offset, scale = CURVES[self.function]
        return offset + scale * np.tanh(scale * low) - SLACK, offset + scale * np.tanh(scale * high) + SLACK

    def least(self, c: Any, nu: Array, low: Array, high: Array) -> Array:
        """At most the least c·f(z) − ν·z for z from `low` to `high`."""
        size = np.maximum(abs(low), abs(high))
        if self.function not in CURVES:
            ends = [c * z.clip(0) - nu * z for z in (low, high, np.clip(0, low, high))]
            return np.minimum.reduce(ends) - SLACK * (abs(c) * high.clip(0) + abs(nu) * size)  # type: ignore[no-any-return]
        # On one side of 0 it is concave, and least at an end. On the other it is convex, and above every tangent.
        (offset, scale), bend = CURVES[self.function], np.clip(0, low, high)
        a, b = np.where(c > 0, low, bend), np.where(c > 0, bend, high)
        with np.errstate(all="ignore"):
            flat = np.arctanh(np.sqrt((1 - nu / (c * scale**2)).clip(0, 1))) / scale
        at = np.nan_to_num(np.where(c > 0, -flat, flat)).clip(a, b)
        values = [c * (offset + scale * np.tanh(scale * z)) - nu * z for z in (low, high, bend, at)]
        slope = c * scale**2 * (1 - np.tanh(scale * at) ** 2) - nu
        values[-1] += np.minimum(slope * (a - at), slope * (b - at))
        return np.minimum.reduce(values) - SLACK * (abs(c) + (abs(c) + abs(nu)) * size)  # type: ignore[no-any-return]


Choice: TypeAlias = Callable[[Layer, Array], tuple[Array, Array]]
"""From a layer and the coefficients t, to its ν and a lower bound (k,) on the rest of its terms, less all rounding."""


def backward(layers: list[Layer], t: Array, choose: Choice) -> Array:
    """Passes `t` (variables, k) back through `layers` in place, and returns the constants that this leaves."""
    constant = np.zeros(t.shape[1])
    for layer in reversed(layers):
        nu, rest = choose(layer, t)
        constant += rest + layer.bias[:, 0] @ nu
        t[layer.reads] += layer.weight.T @ nu
    return constant


def chord(low: Array, high: Array) -> Array:
    """The slope of the lowest line above a ReLU."""
    return high.clip(0) / (high.clip(0) - low.clip(None, 0)).clip(TINY)  # type: ignore[no-any-return]


def blocks(count: int, variables: int) -> Iterator[slice]:
    step = max(64, BLOCK // variables)
    return (slice(start, start + step) for start in range(0, count, step))


def rows_of(layer: Layer, rows: Array, signs: Any) -> Array:
    """The coefficients t of ±z for some neurons of `layer`."""
    t, chosen = np.zeros((layer.own.start, len(rows))), layer.weight[rows]
    t[layer.reads] = (chosen.toarray() if sparse.issparse(chosen) else chosen).T * signs
    return t


@dataclass
class Bounds:
    """The range of every z on some parts of `region`, from `low` to `high`. Both start with the parts' boxes.

    Layer by layer, a range is found by intervals, and then by a backward pass in which each earlier neuron stands
    between two lines. `hints` may suggest the lines' slopes, `below` and `above`. If it claims ranges, `low` and
    `high`, none is made narrower than claimed, so that the prover's multipliers still fit.
    """

    layers: list[Layer]
    region: Region
    low: Array
    high: Array
    errors: dict[Layer, Array] = field(default_factory=dict)
    lines: dict[Layer, list[Array]] = field(default_factory=dict)

    @classmethod
    def of(cls, layers: list[Layer], region: Region, least: Array, most: Array, hints: dict[str, Array]) -> "Bounds":
        d, rest = len(least), np.zeros((layers[-1].own.stop - len(least), least.shape[1]))
        floor, ceiling = np.concatenate([least, rest]), np.concatenate([most, rest])
        self, sizes = cls(layers, region, floor.copy(), ceiling.copy()), np.maximum(abs(floor), abs(ceiling))
        for depth, layer in enumerate(layers):
            own, error = layer.own, self.errors.setdefault(layer, layer.error(sizes))
            given = {name: each[own.start - d : own.stop - d] for name, each in hints.items() if layer.function}
            middle = layer.weight @ (floor[layer.reads] / 2 + ceiling[layer.reads] / 2) + layer.bias
            half = layer.magnitude @ (ceiling[layer.reads] / 2 - floor[layer.reads] / 2) + error
            low, high = middle - half, middle + half
            for sign, end, name in ((-1, high, "high"), (1, low, "low")) if layer.function else ():
                bent = ((low < 0) & (high > 0)) | (layer.function in CURVES)
                rows, owner = (sign * end < sign * given[name] if name in given else bent).nonzero()
                for part in blocks(len(rows), own.start):
                    at = rows[part], owner[part]
                    found = self._lowest(depth, rows_of(layer, at[0], sign), at[1])
                    end[at] = sign * np.maximum(sign * end[at], found + sign * layer.bias[at[0], 0] - error[at])
            low, high = np.minimum(low, given.get("low", low)), np.maximum(high, given.get("high", high))
            self.low[own], self.high[own] = low, high
            floor[own], ceiling[own] = layer.image(low, high)
            sizes[own] = np.maximum(abs(floor[own]), abs(ceiling[own]))
            if layer.function:
                below = np.broadcast_to(given.get("below", high > -low), low.shape).astype(float)
                above = np.broadcast_to(given["above"], low.shape) if layer.function in CURVES else chord(low, high)
                drop, lift = layer.least(1, below, low, high), -layer.least(-1, -above, low, high)
                self.lines[layer] = [below, above, drop - abs(below) * error, lift + abs(above) * error]
        require((np.maximum(abs(self.low), abs(self.high)) < LARGEST).all(), "a neuron's range is too large")
        return self

    def least_output(self, weights: Array, owner: Array) -> Array:
        """At most the least of each column of `weights` times the outputs, on the part `owner`."""
        last, t = self.layers[-1], np.zeros((self.layers[-1].own.start, len(owner)))
        t[last.reads] = last.weight.T @ weights
        return self._lowest(-1, t, owner) + last.bias[:, 0] @ weights - dot(abs(weights), self.errors[last][:, owner])  # type: ignore[no-any-return]

    def _lowest(self, depth: int, t: Array, owner: Array) -> Array:
        def own(values: Array) -> Array:
            return values if values.shape[1] == 1 else values.take(owner, 1)

        def choose(layer: Layer, t: Array) -> tuple[Array, Array]:
            below, above, drop, lift = map(own, self.lines[layer])
            positive, negative = np.maximum(t[layer.own], 0), np.minimum(t[layer.own], 0)
            rest = dot(positive, drop) + dot(negative, lift)
            positive *= below
            negative *= above
            return np.add(positive, negative, out=positive), rest

        d, constant = len(self.region.least), backward(self.layers[:depth], t, choose)
        return finite(constant + self.region.lowest(t[:d], own(self.low[:d]), own(self.high[:d])) - TINY)


def finite(bounds: Array) -> Array:
    """What overflowed, or is NaN, proves nothing."""
    return np.where(np.isfinite(bounds), bounds, -np.inf)
