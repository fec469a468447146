"""Takes linear functions of a node back to the input, and finds their least values there.

Coefficients are (entries, g, k): k functions in each of g groups, each of which lies in one region. Entries come first,
so that the rows for one part of an image can be picked out cheaply.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.operators.maps import Support, spread, within
from sepbench_verifiers.operators.planes import dot
from sepbench_verifiers.problems.norms import lowest_corner
from sepbench_verifiers.problems.regions import Regions

Part: TypeAlias = tuple[Tensor, Support]
"""Coefficients, and the entries of a node that they are for."""
Crossing: TypeAlias = Callable[[int, Tensor, Support], tuple[list[Part], Tensor | float]]
"""From a nonlinear node and the coefficients on its outputs, to those on each input (or none), and a constant."""


@dataclass(frozen=True)
class Pulled:
    """For each function: `normal`·x + `constant` ± `rounding`, with x restricted to `support`."""

    normal: Tensor
    support: Support
    constant: Tensor
    rounding: Tensor


def pull(
    network: Network, parts: dict[int, Part], cross: Crossing, rounding: Mapping[int, Tensor], owner: Tensor | None
) -> Pulled:
    """Write the sum of `parts`, by node, in terms of the input. `rounding` is (size, n); `owner` is as in `pick`."""
    waiting, like = dict(parts), next(iter(parts.values()))[0]
    constant = error = like.new_zeros(like.shape[1:])
    for at in range(max(parts), 0, -1):
        if at not in waiting:
            continue
        node, (columns, support) = network.nodes[at], waiting.pop(at)
        if affine := network.affine(at, like.dtype):
            flat = _flat(columns)
            added: Tensor | float = _grouped((within(affine.bias, support) @ flat)[None], like)[0]
            if at in rounding:
                error = error + dot(columns.abs(), pick(rounding[at], support, owner))
            pulled = [each.pull(flat, support) for each in affine.maps]
            pulled = [(_grouped(each, like), reached) for each, reached in pulled]
        else:
            pulled, added = cross(at, columns, support)
        constant = constant + added
        for source, part in zip(node.sources, pulled, strict=False):
            waiting[source] = _added(waiting[source], part, network.nodes[source].size) if source in waiting else part
    normal, support = waiting.get(0) or (torch.zeros_like(constant)[None], like.new_zeros(1, dtype=torch.int64))
    return Pulled(normal, support, constant, error)


def pick(values: Tensor, support: Support, owner: Tensor | None) -> Tensor:
    """`values` (size, n) at `support`, to broadcast against groups in the regions `owner`, or one in each region.

    A `support` (entries, g) gives each group positions of its own, and the value at a negative one is 0.
    """
    if support is not None and support.ndim == 2:
        places = support.clamp(min=0)
        if (count := values.shape[1]) > 1:
            places.mul_(count).add_(torch.arange(count).to(places) if owner is None else owner)
        return within(values.flatten(), places.flatten()).view(places.shape).masked_fill_(support < 0, 0)[..., None]
    values = within(values, support)
    if owner is not None and values.shape[1] > 1:
        values = values.gather(1, owner.expand(len(values), -1))
    return values[..., None]


def filled(columns: Tensor, support: Support, size: int) -> Tensor:
    """`columns` with the zeros outside `support` written out. It may be one for each group, as in `pick`."""
    if support is not None and support.ndim == 2:
        places = support.where(support >= 0, size)[..., None].expand_as(columns)
        return columns.new_zeros(size + 1, *columns.shape[1:]).scatter_add_(0, places, columns)[:size]
    return columns if support is None else _grouped(spread(_flat(columns), support, size), columns)


def _flat(columns: Tensor) -> Tensor:
    """In memory, the longer of the last two axes runs fastest, which makes broadcasting quick."""
    return (columns.mT if columns.shape[1] > columns.shape[2] else columns).flatten(1)


def _grouped(flat: Tensor, like: Tensor) -> Tensor:
    _, groups, count = like.shape
    return flat.reshape(len(flat), count, groups).mT if groups > count else flat.reshape(len(flat), groups, count)


def _added(first: Part, second: Part, size: int) -> Part:
    if first[1] is None or second[1] is None:
        return filled(*first, size) + filled(*second, size), None
    support, place = torch.cat([first[1], second[1]]).unique(return_inverse=True)
    total = spread(_flat(first[0]), place[: len(first[1])], len(support))
    return _grouped(total.index_add(0, place[len(first[1]) :], _flat(second[0])), first[0]), support


def units(entries: Tensor, weights: Tensor, size: int) -> Part:
    """The functions Σₜ `weights`[..., t]·(entry `entries`[..., t]) of a node, from tensors (g, k, t)."""
    used = entries.flatten().bincount(minlength=size) > 0
    support, place = used.nonzero()[:, 0], (used.cumsum(0) - 1)[entries].permute(2, 0, 1)
    flat = weights.new_zeros(len(support), entries[..., 0].numel())
    flat = flat.scatter_add(0, _flat(place), _flat(weights.expand_as(entries).permute(2, 0, 1)))
    return _grouped(flat, place), None if len(support) == size else support


def groups(key: Tensor, most: int) -> Tensor:
    """The places of an ascending `key` as a table (g, k ≤ `most`), each row of one key. Short rows repeat a place."""
    counts = key.unique_consecutive(return_counts=True)[1]
    longest, mean = int(counts.max()), len(key) / len(counts)
    width = longest if longest <= 1.3 * mean else max(1, round(mean / 2))
    width = -(-width // -(-width // most))
    rows = (counts + width - 1) // width
    run = torch.repeat_interleave(rows)
    stop = counts.cumsum(0)[run]
    start = stop - counts[run] + (torch.arange(len(run), device=key.device) - (rows.cumsum(0) - rows)[run]) * width
    return torch.minimum(start[:, None] + torch.arange(width, device=key.device), stop[:, None] - 1)


def blocks(chosen: Tensor, pixels: int, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The `chosen` (size, n) entries of a node, about `most` at a time: entries (g, k), and their regions (g,).

    Neighbours in an image share a block, which then depends on a small part of the input.
    """
    by_pixel = chosen.reshape(-1, pixels, chosen.shape[1]).permute(2, 1, 0)
    owner, pixel, channel = by_pixel.nonzero().T
    if not len(owner):
        return
    entry, key = channel * pixels + pixel, owner
    if pixels > 1 and chosen.shape[1] > 1:
        stretch = pixel.bincount().cumsum(0)[pixel] // most
        key, order = (stretch * chosen.shape[1] + owner).sort(stable=True)
        entry, owner = entry[order], owner[order]
    table = groups(key, most)
    for rows in table.split(max(1, most // table.shape[1])):
        yield entry[rows], owner[rows[:, 0]]


@dataclass(frozen=True, eq=False)
class Moves:
    """`regions`, in the layout of coefficients."""

    regions: Regions
    dtype: torch.dtype = torch.float64

    @cached_property
    def _ends(self) -> tuple[Tensor, ...]:
        regions = self.regions
        low, high = regions.low, regions.high
        if regions.norm.is_box:
            return self._columns((low + high) / 2, (high - low) / 2)
        if regions.unit is None:
            return self._columns(low, high)
        return self._columns(low / regions.unit, high / regions.unit, regions.unit)

    @cached_property
    def centre(self) -> Tensor:
        return self._columns(self.regions.x)[0]

    def _columns(self, *rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.T.to(self.dtype).contiguous() for each in rows)

    def lowest(self, normal: Tensor, support: Support = None, owner: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A lower bound (g, k) on `normal`·δ over moves δ from a region's centre, and a δ that nearly attains it."""
        first, second, *unit = (pick(each, support, owner) for each in self._ends)
        if self.regions.norm.is_box:
            step = lowest_corner(normal, first, second)
            return dot(normal, step), step
        eps = pick(self.regions.eps[None], None, owner)[0]
        bound, step = self.regions.norm.lowest(normal * unit[0] if unit else normal, first, second, eps, 0)
        return bound, step * unit[0] if unit else step

    def minimiser(self, normal: Tensor, owner: Tensor | None) -> Tensor:
        """That δ alone."""
        if not self.regions.norm.is_box:
            return self.lowest(normal, None, owner)[1]
        return lowest_corner(normal, *(pick(each, None, owner) for each in self._ends))
