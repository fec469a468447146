"""The layers that built-in models need beside torch's."""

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


class Steps(nn.Module):
    """Each channel of an image becomes one for each of `starts`, which rises from 0 to 3 over the next `width`."""

    def __init__(self, starts: list[float], width: float) -> None:
        super().__init__()
        self.starts, self.width = starts, width

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([((x - start) * (3 / self.width)).clamp(0, 3) for start in self.starts], 1)


class Centre(nn.Module):
    """For training alone: gives each channel the learned mean `bias` over a batch, and tracks the `mean` it had."""

    mean: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("mean", torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        # Sums and broadcasts are fastest along long rows of memory, where the channels come last.
        last = x.movedim(1, -1)
        rows = last.flatten(1)
        mean = rows.mean(0).float().view(-1, len(self.bias)).mean(0)
        self.mean.lerp_(mean.detach(), 0.02)
        shift = (self.bias - mean).to(x.dtype).repeat(rows.shape[1] // len(mean))
        return (rows + shift).view(last.shape).movedim(-1, 1)
