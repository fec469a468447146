"""A GPU beside one core, which is what a job has otherwise. The data is random, so nothing is downloaded."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from sepbench.api.defenses import benchmark
from sepbench.contracts.box import Box
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Certifier
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Task
from sepbench.keeping.built import build
from sepbench.running.work import configure
from sepbench.separation.estimate import estimate_separation
from sepbench.speed.measure import Comparison, timed


def _images(count: int) -> Task:
    """Ten smooth 28×28 patterns, close enough under noise to be confused."""
    generator = generator_for("images")
    patterns = torch.nn.functional.interpolate(torch.rand(10, 1, 7, 7, generator=generator), scale_factor=4)
    y = torch.randint(10, (count,), generator=generator)
    x = 0.4 + 0.2 * patterns[y] + 0.1 * torch.randn(count, 1, 28, 28, generator=generator)
    return Task.from_arrays(x.clamp(0, 1), y, box=Box(0, 1))


def accelerator(device: str) -> Iterator[Comparison]:
    threads, task = torch.get_num_threads(), _images(20_000)
    tasks = {"cpu": task, device: task.to(device)}
    models: dict[str, Model] = {}

    def train(on: str) -> float:
        models[on] = build(tasks[on], model="cnn:noise=0.5,epochs=3").setting.base
        return float((models[on](tasks[on].test.x) != tasks[on].test.y).double().mean())

    def smooth(on: str) -> float:
        built = build(tasks[on], "gaussian:sigma=0.5,n=10000,radii=full", model=models[on], eps=0.5)
        assert isinstance(built.classifier, Certifier)
        test = tasks[on].test[:50]
        certificate = built.classifier.certify(test.x, test.y, built.setting.threat)
        assert certificate is not None
        return float(certificate.radius.mean())

    def separate(on: str) -> float:
        return estimate_separation(tasks[on].train.x, tasks[on].train.y, 2.05).lower

    def attack(on: str) -> float:
        rows = benchmark(tasks[on], _plain, model=models[on], attacks="pgd", eps=1.0, points=2000, device=on)
        return float(rows.adv_risk.iloc[0])

    works: list[tuple[str, str, Callable[[str], float], float]] = [
        ("training a cnn", "risk", train, 0.02),
        ("full certified radii, cnn, 50 points", "mean radius", smooth, 0.05),
        (f"Ŝ(2ε), {len(task.train):,} points", "Ŝ", separate, 0.0),
        ("pgd on a cnn, 2,000 points", "adv_risk", attack, 0.05),
    ]
    configure(device)
    try:
        for work, figure, measure, tolerance in works:
            ours_s, a = timed(partial(measure, device), 2)
            peer_s, b = timed(partial(measure, "cpu"))
            agreement = f"{figure} {a:.4f} against {b:.4f}"
            yield Comparison(
                f"{work}, on {device}", "one core", ours_s, peer_s, None, agreement, abs(a - b) <= tolerance
            )
    finally:
        torch.set_num_threads(threads)


def _plain(setting: Setting) -> Model:
    return setting.base
