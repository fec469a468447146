"""The verifier on networks that others trained, beside their published figures. docs/verifiers.md names the files."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sepbench.api.classifiers import evaluate
from sepbench.contracts.errors import InputError, suggest

HEADER = (
    *("network", "points", "threat", "effort", "certified", "after attacks", "best published"),
    *("processor time", "a point", "in proofs"),
)


class _Normalise(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        mean, scale = images.new_tensor([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]])[..., None, None] / 255
        return images.sub(mean).div(scale)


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
    best: str
    effort: int = 10
    block: int = 50
    """Points between two reports of progress."""

    def load(self, folder: Path) -> tuple[nn.Module, Tensor, Tensor]:
        """The network, its images in [0, 1], and their labels."""
        module = self.build()
        saved = torch.load(folder / self.weights, map_location="cpu", weights_only=True)
        module.load_state_dict(dict(zip(module.state_dict(), saved.values(), strict=True)))
        with np.load(folder / self.points) as arrays:
            return module.eval(), torch.from_numpy(arrays["x"]) / 255, torch.from_numpy(arrays["y"]).long()


_MNIST, _CIFAR = partial(_cnn, 1, 1568), partial(_cnn, 3, 2048, _Normalise())
_spectral = partial(Published, "spectral MLP", "spectral_NOR_MLP_B.pth", _mlp, "mnist-200.npz", "2", "1.0", "41%")
_adv = partial(Published, "MNIST CNN-A-Adv", "mnist_cnn_a_adv.model", _MNIST, "mnist-200.npz", "inf", "0.3", "76.0%")
_mix = partial(Published, "CIFAR CNN-A-Mix", "cifar_cnn_a_mix.model", _CIFAR, "cifar-200.npz", "inf", "2/255", "48.0%")
ROWS = {
    "wong-kolter": Published(
        "Wong–Kolter", "wong-kolter-mnist.pth", _MNIST, "mnist-test.npz", "inf", "0.1", "94.18%", effort=1, block=2000
    ),
    "mnist-cnn": _adv(effort=5),
    "cifar-cnn": _mix(effort=2),
    "spectral-1": _spectral(effort=1),
    "spectral-2": _spectral(effort=2),
    "spectral-10": _spectral(),
    "mnist-cnn-long": _adv(effort=100),
    "cifar-cnn-long": _mix(effort=20),
}


@dataclass(frozen=True)
class Choice:
    """The `folder` of the files; the `rows` to measure, or all whose files are there; and `points`, as N or A:B.

    `beside` is the `sepbench` command of another installation, which measures each row too.
    """

    folder: Path | None = None
    rows: Sequence[str] = ()
    points: str | None = None
    beside: Path | None = None

    def span(self) -> slice:
        if not (ends := re.fullmatch(r"(?:([0-9]+):)?([0-9]*)", self.points or "")):
            raise InputError(f"points: give N for the first N, or A:B for a range, got {self.points!r}.")
        return slice(*(int(end) if end else None for end in ends.groups()))


def networks(choice: Choice, device: str) -> Iterator[tuple[str, ...]]:
    """Rows under `HEADER`, with the default attacks. Times are of the whole row, attacks included."""
    if (folder := choice.folder) is None:
        raise InputError("networks: give the folder of their files as --networks DIR.")
    for name in choice.rows:
        if name not in ROWS:
            raise InputError(f"row: there is no row {name!r}. {suggest(name, ROWS)}")
    if choice.beside and not choice.beside.is_file():
        raise InputError(f"beside: there is no command {choice.beside}.")
    points, asked = choice.span(), {name: ROWS[name] for name in choice.rows or ROWS}
    absent = [
        each for each in asked.values() if not ((folder / each.weights).is_file() and (folder / each.points).is_file())
    ]
    if len(absent) == len(asked) or (absent and choice.rows):
        pairs = "; ".join(dict.fromkeys(f"{each.weights} and {each.points}" for each in absent))
        raise InputError(f"networks: {folder} lacks these pairs of files: {pairs}.")
    return (
        row
        for name, each in asked.items()
        if each not in absent
        for row in (_measured(each, folder, points, device), *_beside(choice, name, device))
    )


def _beside(choice: Choice, name: str, device: str) -> Iterator[tuple[str, ...]]:
    """The other installation's own row of that name, with its version, if it has one."""
    if choice.beside is None:
        return
    options = {"only": "networks", "networks": choice.folder, "row": name, "points": choice.points, "device": device}
    command = [str(choice.beside.resolve()), "speed", *(f"--{key}={value}" for key, value in options.items() if value)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    for line in [line for line in printed.splitlines() if line.startswith("| ")][2:]:
        network, *cells = line.strip("| ").split(" | ")
        yield f"{network}, by {printed.split(' on ')[0]}", *cells


def _measured(each: Published, folder: Path, points: slice, device: str) -> tuple[str, ...]:
    """The row so far is printed after each block of points, so that a run that is cut short leaves a figure."""
    module, images, labels = each.load(folder)
    if not len(labels[points]):
        raise InputError(f"points: none is chosen of the {len(labels):,} in {each.points}.")
    options: dict[str, Any] = {"eps": each.eps, "norm": each.norm, "box": (0, 1), "device": device}
    threat, totals = f"ℓ{each.norm.replace('inf', '∞')} {each.eps}", np.zeros(4)
    wall, processor = time.perf_counter(), time.process_time()
    for x, y in zip(images[points].split(each.block), labels[points].split(each.block), strict=True):
        found = evaluate(module, x, y, verifiers=[f"auto:effort={each.effort}"], **options).iloc[0]
        totals += (len(y), len(y) * (1 - found.adv_risk_certified), len(y) * (1 - found.adv_risk), found.proof_s)
        (count, certified, unbroken, proving), seconds = totals, time.process_time() - processor
        row = (
            *(each.name, f"{count:,.0f}", threat, str(each.effort)),
            *(f"{certified / count:.2%}", f"{unbroken / count:.2%}", each.best),
            *(f"{seconds:,.0f} s", f"{seconds / count:.2g} s", f"{proving / (time.perf_counter() - wall):.0%}"),
        )
        print(*row, sep=" | ", file=sys.stderr, flush=True)
    return row
