"""The verifier on networks that others trained, beside their published figures. docs/verifiers.md names the files."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sepbench.api import evaluate
from sepbench.contracts.errors import InputError

HEADER = ("network", "points", "threat", "effort", "certified", "after attacks", "best published", "time", "in proofs")


class _Normalise(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        mean, scale = images.new_tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]])[..., None, None] / 255
        return (images - mean) / scale


def _cnn(channels: int, features: int, *first: nn.Module) -> nn.Module:
    convolutions = (nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU())
    return nn.Sequential(*first, *convolutions, nn.Flatten(), nn.Linear(features, 100), nn.ReLU(), nn.Linear(100, 10))


def _mlp() -> nn.Module:
    hidden = (nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10))


@dataclass(frozen=True)
class Published:
    """A network in the file `weights`, the images in the file `points`, and the best certified accuracy in print."""

    name: str
    weights: str
    build: Callable[[], nn.Module]
    points: str
    norm: str
    eps: str
    efforts: tuple[int, ...]
    best: str

    def load(self, folder: Path) -> tuple[nn.Module, Tensor, Tensor]:
        """The network, its images in [0, 1], and their labels."""
        module = self.build()
        saved = torch.load(folder / self.weights, map_location="cpu", weights_only=True)
        module.load_state_dict(dict(zip(module.state_dict(), saved.values(), strict=True)))
        with np.load(folder / self.points) as arrays:
            return module.eval(), torch.from_numpy(arrays["x"]) / 255, torch.from_numpy(arrays["y"]).long()


NETWORKS = (
    Published(
        "Wong–Kolter",
        "wong-kolter-mnist.pth",
        lambda: _cnn(1, 1568),
        "mnist-test.npz",
        "inf",
        "0.1",
        (10,),
        "95.62%, exact",
    ),
    Published(
        "MNIST CNN-A-Adv", "mnist_cnn_a_adv.model", lambda: _cnn(1, 1568), "mnist-200.npz", "inf", "0.3", (10,), "76.0%"
    ),
    Published(
        "CIFAR CNN-A-Mix",
        "cifar_cnn_a_mix.model",
        lambda: _cnn(3, 2048, _Normalise()),
        "cifar-200.npz",
        "inf",
        "2/255",
        (10,),
        "48.0%",
    ),
    Published("spectral MLP", "spectral_NOR_MLP_B.pth", _mlp, "mnist-200.npz", "2", "1.0", (1, 10), "41%"),
)


def networks(folder: Path | None, device: str) -> Iterator[tuple[str, ...]]:
    """A row under `HEADER` for each network and effort, with the default attacks. Times are of the whole row."""
    if folder is None:
        raise InputError("give the folder of their files as --networks DIR.")
    present = [each for each in NETWORKS if (folder / each.weights).is_file() and (folder / each.points).is_file()]
    if not present:
        pairs = "; ".join(f"{each.weights} and {each.points}" for each in NETWORKS)
        raise InputError(f"{folder} holds none of these: {pairs}.")
    for each in present:
        module, x, y = each.load(folder)
        for effort in each.efforts:
            start, threat = time.perf_counter(), f"ℓ{each.norm.replace('inf', '∞')} {each.eps}"
            options: dict[str, Any] = {"eps": each.eps, "norm": each.norm, "box": (0, 1), "device": device}
            row = evaluate(module, x, y, verifiers=[f"auto:effort={effort}"], **options).iloc[0]
            accuracies = (f"{1 - risk:.2%}" for risk in (row.adv_risk_certified, row.adv_risk))
            times = (f"{time.perf_counter() - start:,.0f} s", f"{row.proof_s / len(x):.2g} s a point")
            yield (each.name, f"{len(x):,}", threat, str(effort), *accuracies, each.best, *times)
