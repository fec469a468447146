"""What goes before and after someone's module. Each is a few plain torch operators, which a trace can follow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Route = tuple[Any, ...]
"""The keys, places or attributes that lead to one part of what a model returns."""


class Rescale(nn.Module):
    """x·`factor` + `shift`."""

    factor: Tensor
    shift: Tensor

    def __init__(self, factor: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("factor", factor.float())
        self.register_buffer("shift", shift.float())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor + self.shift


class Select(nn.Module):
    """The given columns, in the given order."""

    columns: Tensor

    def __init__(self, columns: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.columns)


class Permute(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes).contiguous()


class Cast(nn.Module):
    """A copy in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.clone() if x.dtype == self.dtype else x.to(self.dtype)


class Blank(nn.Module):
    """NaN in each feature whose marker is set. `markers` has a marker's place for each such feature."""

    marker: Tensor
    marked: Tensor

    def __init__(self, markers: Mapping[int, int], dimension: int) -> None:
        super().__init__()
        self.register_buffer("marker", torch.tensor([markers.get(place, place) for place in range(dimension)]))
        self.register_buffer("marked", self.marker != torch.arange(dimension))

    def forward(self, x: Tensor) -> Tensor:
        return x.masked_fill(self.marked & (x.index_select(1, self.marker) > 0.5), torch.nan)


class Pick(nn.Module):
    """The scores at the end of `route`, as float32 (n, `width`), even if the model squeezed a batch of one."""

    def __init__(self, route: Route, width: int) -> None:
        super().__init__()
        self.route, self.width = route, width

    def forward(self, output: Any) -> Tensor:
        scores = follow(output, self.route)
        scores = scores if isinstance(scores, Tensor) else torch.from_numpy(np.array(scores))
        return scores.reshape(-1, self.width).float()


class Threshold(nn.Module):
    """A binary model's one score s (n, 1), as the two scores (`level`, s)."""

    def __init__(self, level: float) -> None:
        super().__init__()
        self.level = level

    def forward(self, score: Tensor) -> Tensor:
        return nn.functional.pad(score, (1, 0), value=self.level)


class Batches(nn.Module):
    """`module` on a batch of any size, though it takes only from `least` to `most` rows."""

    def __init__(self, module: nn.Module, least: int, most: int = 2**20) -> None:
        super().__init__()
        self.module, self.least, self.most = module, least, most

    def forward(self, x: Tensor) -> Any:
        if self.least <= len(x) <= self.most:
            return self.module(x)
        parts = [self._padded(part) for part in x.split(self.most)]
        return _joined(parts)

    def _padded(self, x: Tensor) -> Any:
        if len(x) >= self.least:
            return self.module(x)
        filler = x[:1].expand(self.least - len(x), *x.shape[1:])
        return tree_map_only(Tensor, lambda y: y[: len(x)] if y.ndim else y, self.module(torch.cat([x, filler])))


class KeepsCopies(nn.Module):
    """Gives gradients to a module that overwrites what its own backward pass needs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: kept.detach().clone(), lambda kept: kept):
            return self.module(x)


def follow(output: Any, route: Route) -> Any:
    for step in route:
        output = output[step] if isinstance(output, Mapping) or isinstance(step, int) else getattr(output, step)
    return output


def _joined(parts: list[Any]) -> Any:
    """The outputs of several batches as that of one."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple | list):
        joined = [_joined([part[place] for part in parts]) for place in range(len(first))]
        return type(first)(*joined) if hasattr(first, "_fields") else joined
    return torch.cat([torch.atleast_1d(part) for part in parts]) if isinstance(first, Tensor) else first
