"""What one input costs a model, in counted operations and stored numbers. The clock is never read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sepbench.contracts.randomness import global_seed

_LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "matmul": 0, "linear": 0, "addmm": 1, "addmv": 1, "baddbmm": 1}
"""For each matrix product, the argument whose last axis is summed over."""
UNSEEN = 1000
"""Operations supposed for each feature, where the work is not done by torch: about a small network's."""


@dataclass(frozen=True)
class Cost:
    """For one input: `operations` in all, the `largest` activation, and all the activations (`kept` for a gradient)."""

    operations: float
    largest: float
    kept: float

    @classmethod
    def guessed(cls, dimension: int, operations: float | None = None) -> "Cost":
        return cls(float(operations or UNSEEN * dimension), dimension, dimension)

    @classmethod
    def counted(cls, function: Callable[[Tensor], object], x: Tensor) -> "Cost":
        """Run `function` on the batch `x`. A product and a sum count as two operations, any other result as one."""
        with global_seed(0), _Counter() as counter:  # type: ignore[no-untyped-call]
            function(x)
        least = x[0].numel()
        return cls(*(max(least, total / len(x)) for total in (counter.operations, counter.largest, counter.kept)))


class _Counter(TorchDispatchMode):
    operations = largest = kept = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(output, Tensor) and not func.is_view:
            self.operations += output.numel() * _per_output(func.overloadpacket.__name__, args)
            self.largest = max(self.largest, output.numel())
            self.kept += output.numel()
        return result


def _per_output(name: str, args: Any) -> int:
    if name in _LEFT_FACTOR:
        return 2 * int(args[_LEFT_FACTOR[name]].shape[-1])
    if name in ("convolution", "_convolution", "conv1d", "conv2d", "conv3d"):
        return 2 * math.prod(args[1].shape[1:])
    if "scaled_dot_product" in name:
        return 4 * int(args[1].shape[-2])
    if "dist" in name and len(args) > 1 and isinstance(args[1], Tensor):
        return 3 * int(args[1].shape[-1]) if args[1].ndim else 1
    return 1
