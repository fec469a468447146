"""`strong`, without verifiers, beside AutoAttack's standard ensemble: the same model, points and ε for both."""

import hashlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sepbench.api.classifiers import evaluate
from sepbench.contracts.box import Box
from sepbench.contracts.errors import InputError, NotApplicable, suggest
from sepbench.contracts.geometry import distance, parse_norm
from sepbench.contracts.randomness import global_seed
from sepbench.contracts.task import Task
from sepbench.host import provenance
from sepbench.host.cache import cache_folder
from sepbench.host.files import write_atomic
from sepbench.keeping.built import build
from sepbench.plugins.models import adapted_model
from sepbench.speed.measure import Comparison
from sepbench.speed.networks import ROWS, Choice

POINTS = 50
_NORMS = ("inf", "2", "1")
_ROUNDING = 1e-4
"""The share by which the peer's examples may overshoot ε, since it projects in float32."""


@dataclass(frozen=True)
class Subject:
    """A network, and for ℓ∞, ℓ2 and ℓ1 an ε at which about half of its points break.

    `source` is a row of `speed.networks`, an ONNX file for MNIST, or else a built-in model for `digits`.
    """

    name: str
    source: str
    eps: tuple[float, float, float]

    @property
    def files(self) -> tuple[str, ...]:
        if self.source in ROWS:
            return ROWS[self.source].weights, ROWS[self.source].points
        return (self.source, "mnist-200.npz") if self.source.endswith(".onnx") else ()

    def load(self, folder: Path) -> tuple[nn.Module, Tensor, Tensor]:
        """The network, its images in [0, 1], and their labels."""
        if self.source in ROWS:
            return ROWS[self.source].load(folder)
        if self.files:
            with np.load(folder / self.files[1]) as arrays:
                x, y = arrays["x"] / np.float32(255), arrays["y"]
            task = Task.from_arrays(x_test=x, y_test=y, box=Box(0, 1))
            base = adapted_model(folder / self.source, task)
        else:
            built = build("digits", model=self.source)
            task, base = built.task, built.setting.base
        assert isinstance(base.source, nn.Module) and task.shape
        return nn.Sequential(nn.Flatten(), base.source), task.test.x.view(-1, *task.shape), task.test.y


SUBJECTS = {
    "digits": Subject("`mlp` for digits", "mlp", (0.1, 0.5, 1.5)),
    "wong-kolter": Subject("Wong–Kolter", "wong-kolter", (0.145, 1.1, 2.8)),
    "mnist-cnn": Subject("MNIST CNN-A-Adv", "mnist-cnn", (0.315, 1.3, 5.0)),
    "cifar-cnn": Subject("CIFAR CNN-A-Mix", "cifar-cnn", (0.01, 0.33, 2.7)),
    "spectral": Subject("spectral MLP", "spectral-1", (0.075, 1.1, 6.8)),
    "mnist-256x2": Subject("MNIST 256×2", "mnist-net_256x2.onnx", (0.04, 0.68, 4.8)),
    "maxpool": Subject("MNIST max-pool", "Convnet_maxpool.onnx", (0.025, 0.29, 1.5)),
}


def attacks(choice: Choice) -> Iterator[Comparison]:
    """On the published networks if there is a folder of them, and otherwise on `digits`. Times are processor times."""
    folder, points = choice.folder or Path(), choice.span() if choice.points else slice(POINTS)
    for subject in chosen(choice):
        module, images, labels = subject.load(folder)
        x, y = images[points], labels[points]
        if not len(y):
            raise InputError(f"points: none is chosen of the {len(labels):,} of {subject.name}.")
        evaluate(module, x[:2], y[:2], eps=0, verifiers="none")  # So that no import is timed.
        for norm, eps in zip(_NORMS, subject.eps, strict=True):
            peer_s, theirs = autoattack(module, x, y, norm, eps)
            ours_s, ours = strong(module, x, y, norm, eps)
            work = f"{subject.name}, ℓ{norm.replace('inf', '∞')} {eps:g}, {len(y)} points"
            a, b, missed = (int(each.sum()) for each in (ours, theirs, theirs & ~ours))
            answers = f"{a} broken against {b}, {missed} by the peer alone"
            print(f"{work}: {answers}; {ours_s:.1f} s against {peer_s:.1f} s", file=sys.stderr, flush=True)
            yield Comparison(work, "AutoAttack", ours_s, peer_s, 5, answers, a >= b)


def strong(module: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float) -> tuple[float, Tensor]:
    """The seconds of a whole row, the harness's checks included, and which points it broke."""
    start = time.process_time()
    rows = evaluate(module, x, y, eps=eps, norm=norm, box=(0, 1), verifiers="none")
    return time.process_time() - start, torch.tensor(rows.attrs["details"].points.upper.to_numpy() <= eps)


def autoattack(module: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float) -> tuple[float, Tensor]:
    """Its seconds, and which points it broke. That takes minutes, so the result is kept for this machine."""
    try:
        from pyautoattack import AutoAttack
    except ImportError:
        raise NotApplicable('the peer is missing: in the checkout, pip install ".[peers]".') from None
    machine = provenance.hardware(), torch.get_num_threads(), version("torch"), version("pyautoattack")
    digest = hashlib.sha256(repr((*machine, norm, eps)).encode())
    for tensor in (x, y, *module.state_dict().values(), *module.buffers()):
        digest.update(tensor.numpy().tobytes())
    path = cache_folder() / "autoattack" / f"{digest.hexdigest()[:24]}.json"
    if path.is_file():
        print(f"AutoAttack's result is read from {path}", file=sys.stderr)
    else:
        peer = AutoAttack(module.requires_grad_(False), norm=f"L{norm}", eps=eps, seed=0)
        peer.logger.setLevel(logging.ERROR)
        start = time.process_time()
        with global_seed(0):
            found, answers = peer.run_standard_evaluation(x, y)
        seconds = time.process_time() - start
        near = distance(found.flatten(1), x.flatten(1), parse_norm(norm)) <= eps * (1 + _ROUNDING)
        write_atomic(path, json.dumps({"seconds": seconds, "broken": (near & (answers != y)).tolist()}).encode())
    kept = json.loads(path.read_text())
    return kept["seconds"], torch.tensor(kept["broken"])


def chosen(choice: Choice) -> list[Subject]:
    """The rows that were asked for, or else all whose files are there. Raises for any bad choice."""
    choice.span()
    for name in choice.rows:
        if name not in SUBJECTS:
            raise InputError(f"row: there is no row {name!r} of attacks. {suggest(name, SUBJECTS)}")
    usual = [name for name, subject in SUBJECTS.items() if bool(subject.files) == bool(choice.folder)]
    asked = [SUBJECTS[name] for name in choice.rows or usual]
    if not choice.folder and any(subject.files for subject in asked):
        raise InputError("networks: give the folder of their files as --networks DIR.")
    absent = [each for each in asked if not all(Path(choice.folder or "", file).is_file() for file in each.files)]
    if absent == asked or (absent and choice.rows):
        pairs = "; ".join(" and ".join(each.files) for each in absent)
        raise InputError(f"networks: {choice.folder} lacks these pairs of files: {pairs}.")
    return [each for each in asked if each not in absent]
