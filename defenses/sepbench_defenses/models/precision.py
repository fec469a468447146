"""Where training may multiply in half precision. Weights are always float32."""

import torch
from torch import Tensor

LEAST_FEATURES = 256
"""With fewer, products are cheap anyway, and margins too narrow for eight bits."""


def quick_dtype(x: Tensor) -> torch.dtype:
    """bfloat16 for wide rows on a processor with instructions for it, where it is about four times as fast."""
    known = x.device.type == "cpu" and hasattr(torch.cpu, "get_capabilities")
    native = known and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if native and x.shape[1] >= LEAST_FEATURES else torch.float32
