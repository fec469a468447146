"""The greatest entries of many short vectors."""

import torch
from torch import Tensor


def greatest(values: Tensor, count: int, dim: int) -> tuple[Tensor, Tensor]:
    """`topk` of `values` ≥ 0. Those that differ only in the last few bits of a float64 count as tied.

    Such floats are ordered as their bits are, so each carries its place in those last bits. NumPy sorts whole numbers
    with vector instructions, several times as fast as torch selects on a CPU.
    """
    if not values.is_cpu:
        return values.topk(count, dim)
    size = values.shape[dim]
    last_bits = 2 ** size.bit_length() - 1
    rows = values.detach().movedim(dim, -1).to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    keys = rows.view(torch.int64).bitwise_not_().bitwise_and_(~last_bits).bitwise_or_(torch.arange(size)).numpy()
    if size > 8 * count:
        keys.partition(count)
        keys = keys[..., :count]
    keys.sort()
    places = torch.from_numpy(keys[..., :count] & last_bits).movedim(-1, dim)
    return values.gather(dim, places), places
