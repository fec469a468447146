"""Keeps torch to the float32 sums of products whose rounding the proofs allow for.

TF32 drops bits. NNPACK and cuDNN may convolve by Winograd's or Fourier's method, whose errors are not those of a sum.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def keep_plain() -> None:
    """For the rest of this process."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.nnpack.set_flags(False)
    torch.backends.cudnn.enabled = False


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """`keep_plain`, and then the caller's settings again."""
    precision, cudnn = torch.get_float32_matmul_precision(), torch.backends.cudnn.enabled
    try:
        with torch.backends.nnpack.flags(enabled=False):
            keep_plain()
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.enabled = cudnn


@contextmanager
def with_cudnn() -> Iterator[None]:
    """For training, on whose arithmetic no proof rests."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, True
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


class PresentSettings(TorchDispatchMode):
    """Meanwhile, a traced TorchScript convolution obeys torch's settings, and not those that its trace recorded."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket is torch.ops.aten._convolution:
            return torch.ops.aten.convolution(*args[:9])
        return func(*args, **(kwargs or {}))
