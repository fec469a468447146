"""The layer that built-in models need beside torch's."""

import torch
from torch import Tensor, nn


class Standardise(nn.Module):
    """(x − mean) / scale for each feature. Both are buffers, so they are stored with the weights."""

    mean: Tensor
    scale: Tensor

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dimension))
        self.register_buffer("scale", torch.ones(dimension))

    def measure(self, x: Tensor, *, noise: float, shared: bool) -> None:
        """Fit to the rows of `x` under Gaussian `noise`.

        A `shared` scale suits features in common units: one of its own would magnify a nearly constant pixel.
        """
        sample = x[:: max(1, x.numel() // 2**23)].double()
        variance = sample.var(0, correction=0) + noise**2
        typical = float(variance.mean()) or 1.0
        self.mean.copy_(sample.mean(0))
        self.scale.copy_(torch.where((variance == 0) | shared, typical, variance).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.scale
