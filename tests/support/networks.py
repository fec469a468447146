"""Small networks that between them use every operator that a verifier reads. Each takes 16 features to 3 scores."""

import torch
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    """`forward(x)` is `function(layers, x)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(self.layers, x)


def image(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *layers[:-1], nn.Flatten(), layers[-1])


def residual(layers, x):
    first, norm, second, last = layers
    h = F.relu(norm(first((x.view(-1, 1, 4, 4) - 0.4) / 0.3)))
    out = second(h)
    out += h
    return last(F.relu(out, inplace=True).mean((2, 3)))


def max_min(layers, x):
    a, b = layers[0](x).chunk(2, 1)
    return layers[1](torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1))


def joined(layers, x):
    return layers[1](torch.cat([layers[0](x).relu(), -x[:, ::4], torch.ones(len(x), 1)], 1))


def rows(layers, x):
    return layers[1](layers[0](x.view(-1, 4, 4).transpose(1, 2)).abs().sum(1))


def in_place(layers, x):
    x = x.clone()
    x[:, :8].mul_(2).sub_(1)
    x[:, 15] = x[:, 0]
    return layers[1](layers[0](x).clamp_(-0.3, 0.4))


PIECEWISE_LINEAR = {
    "mlp": lambda: nn.Sequential(
        nn.Linear(16, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)
    ),
    "conv": lambda: image(
        nn.Conv2d(1, 2, 3, 2, 1), nn.ReLU(), nn.Conv2d(2, 4, (2, 1), 1, (1, 0), 2, 2), nn.ReLU(), nn.Linear(16, 3)
    ),
    "residual": lambda: Net(
        residual, nn.Conv2d(1, 2, 2, 2), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 3, padding=1), nn.Linear(2, 3)
    ),
    "max-pool": lambda: image(nn.Conv2d(1, 1, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Linear(4, 3)),
    "average-pool": lambda: image(
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"),
        nn.LeakyReLU(0.2),
        nn.AdaptiveAvgPool2d(2),
        nn.Linear(8, 3),
    ),
    "conv1d": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 8)), nn.Conv1d(2, 2, 3, 2), nn.PReLU(2), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(2, 3)
    ),
    "max-min": lambda: Net(max_min, nn.Linear(16, 8), nn.Linear(8, 3)),
    "sort": lambda: Net(
        lambda f, x: f[1](f[0](x).view(-1, 4, 2).sort().values.flatten(1)), nn.Linear(16, 8), nn.Linear(8, 3)
    ),
    "maxout": lambda: Net(lambda f, x: f[0](x).view(-1, 3, 3).min(2).values, nn.Linear(16, 9)),
    "joined": lambda: Net(joined, nn.Linear(16, 6), nn.Linear(11, 3)),
    "rows": lambda: Net(rows, nn.Linear(4, 2), nn.Linear(2, 3)),
    "in-place": lambda: Net(in_place, nn.Linear(16, 5), nn.Linear(5, 3)),
    "softmax": lambda: nn.Sequential(nn.Linear(16, 6), nn.BatchNorm1d(6), nn.ReLU6(), nn.Linear(6, 3), nn.Softmax(1)),
}
SMOOTH = {
    "tanh": lambda: nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3)),
    "sigmoid": lambda: nn.Sequential(nn.Linear(16, 8), nn.Sigmoid(), nn.Linear(8, 3), nn.LogSoftmax(1)),
}
NETWORKS = PIECEWISE_LINEAR | SMOOTH


def network(name, seed=0):
    """With weights large enough, and biases small enough, that the label depends on the input."""
    module, generator = NETWORKS[name](), torch.Generator().manual_seed(seed)
    for key, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            size = 1.5 * tensor[0].numel() ** -0.5 if key.endswith("weight") else 0.1
            tensor.copy_(0.5 + noise.abs() if key.endswith("var") else size * noise)
    return module.eval().requires_grad_(False)


def inputs(count, seed=0, dimension=16):
    """Points of the unit box, many features of which lie on its faces."""
    return (1.4 * torch.rand(count, dimension, generator=torch.Generator().manual_seed(seed)) - 0.2).clamp(0, 1)
