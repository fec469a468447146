"""The small task on which a plugin is checked, and fresh builds of the plugin on it."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn

from sepbench.contracts.box import Box
from sepbench.contracts.errors import InputError, NotApplicable, PluginError
from sepbench.contracts.geometry import Threat
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split, Task
from sepbench.plugins.building import build_defense, build_task
from sepbench.plugins.models import build_model
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound
from sepbench.plugins.weights import Weights
from sepbench.scoring.lineup import line_up, proof_methods
from sepbench_verifiers.problems.norms import Norm

Made = TypeVar("Made")

POINTS = 32
NORMS = (2.0, math.inf, 1.0)
_SHAPES = ((4,), (1, 8, 8), (1, 28, 28), (3, 32, 32))
_SHARES_OF_THE_GAP = (0.1, 0.3, 0.6)


def require(condition: object, problem: str) -> None:
    """Fail the check with `problem`. Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise AssertionError(problem)


def threat_for(task: Task, norm: float) -> Threat:
    """Three values of ε. At the largest, balls around typical points of different classes overlap."""
    points = task.test[:POINTS]
    apart = torch.cdist(points.x, points.x, p=norm).masked_fill(points.y[:, None] == points.y, math.inf)
    gap = float(apart.amin(1).nan_to_num(posinf=1.0).median())
    return Threat(Norm(norm), tuple(float(f"{share * gap:.3g}") for share in _SHARES_OF_THE_GAP))


@dataclass(frozen=True, eq=False)
class Ground:
    """A task with a base model. Plugins get copies of its data, so that one check cannot spoil the next."""

    task: Task
    base: Model

    @property
    def points(self) -> Split:
        return copy.deepcopy(self.task.test[:POINTS])

    def threat(self, norm: float) -> Threat:
        return threat_for(self.task, norm)

    def copied(self) -> Task:
        task = self.task
        train, validation, unlabeled = copy.deepcopy((task.train, task.validation, task.unlabeled))
        return replace(task, train=train, validation=validation, unlabeled=unlabeled)

    def setting(self, norm: float, task: Task | None = None) -> Setting:
        return Setting.of(task or self.copied(), self.base, self.threat(norm), generator_for("defense", 0))


def blobs(shape: tuple[int, ...]) -> Ground:
    """Three Gaussian classes that press against the box [0, 1], and the linear model of their nearest mean."""
    generator, dimension = generator_for("conformance"), math.prod(shape)
    # Each class is bright in a third of the features, scattered so that no blur or grey scale makes two classes tie.
    owners = torch.randperm(dimension, generator=generator_for("bright")) % 3
    means = 0.2 + 0.6 * (owners == torch.arange(3)[:, None])
    y = torch.randint(3, (1500,), generator=generator)
    x = (means[y] + 0.15 * torch.randn(len(y), dimension, generator=generator)).clamp(0, 1)
    linear = nn.Linear(dimension, 3).eval().requires_grad_(False)
    linear.load_state_dict({"weight": 4 * means, "bias": -2 * means.square().sum(1)})
    base = Model(linear, 3)
    return Ground(Task.from_arrays(x.view(-1, *shape), y, box=Box(0, 1), own_model=base), base)


@dataclass(frozen=True, eq=False)
class Trial:
    """One plugin under test. What several checks need is built once."""

    registry: Registry
    plugin: Bound
    dataset: Bound | None

    @cached_property
    def task(self) -> Task:
        """What a dataset plugin returns."""
        return build_task(self.plugin)

    @property
    def ground(self) -> Ground:
        return self._first_build[0]

    @property
    def norm(self) -> float:
        """The first norm that the plugin accepts."""
        return self._first_build[1]

    @property
    def classifier(self) -> Classifier:
        """A defense or model, shared between checks."""
        classifier = self._first_build[2]
        assert callable(classifier)
        return classifier

    @property
    def classes(self) -> int:
        """A model may have more than its task."""
        return (self.classifier if isinstance(self.classifier, Model) else self.ground.base).classes

    def fresh(self, norm: float | None = None, task: Task | None = None, weights: Weights | None = None) -> Classifier:
        """The defense or model built again, from the same seed."""
        return self._build(self.ground, norm or self.norm, task or self.ground.copied(), weights)

    def in_each_norm(self, attempt: Callable[[float], Made]) -> list[Made]:
        """The results of `attempt` in the norms that are not refused. Skips the check if all are."""
        made, refusals = [], []
        for norm in NORMS:
            try:
                made.append(attempt(norm))
            except (InputError, NotApplicable) as error:
                refusals.append(str(error))
        if not made:
            raise NotApplicable(refusals[0])
        return made

    @cached_property
    def probes(self) -> Tensor:
        """Test points, and mixtures of them, which reach the boundaries between classes."""
        x, generator = self.ground.points.x, generator_for("probes")
        pairs = torch.randint(len(x), (2, 6 * POINTS), generator=generator)
        return torch.cat([x, x[pairs[0]].lerp(x[pairs[1]], torch.rand(6 * POINTS, 1, generator=generator))])

    @cached_property
    def _first_build(self) -> tuple[Ground, float, object]:
        refusals, crashes = [], []
        for ground in self._grounds():
            for norm in NORMS:
                try:
                    if self.plugin.plugin.kind == "attack":
                        return ground, norm, line_up([self.plugin], ground.setting(norm), POINTS, seed=0)
                    if self.plugin.plugin.kind == "verifier":
                        return ground, norm, proof_methods(self.plugin, ground.setting(norm), seed=0)
                    made = self._build(ground, norm, ground.copied())
                    with suppress(PluginError):  # The checks name a wrong answer better.
                        made(ground.points.x)
                    return ground, norm, made
                except (InputError, NotApplicable) as error:
                    refusals.append(str(error))
                except Exception as error:  # Perhaps it is made for images alone.
                    crashes.append(error)
                    break
        raise crashes[0] if crashes else NotApplicable(refusals[0])

    def _grounds(self) -> Iterator[Ground]:
        if self.dataset is None:
            yield from map(blobs, _SHAPES)
        else:
            task = build_task(self.dataset)
            yield Ground(task, build_model(self.registry, self.registry.bind("model", task.model), task))

    def _build(self, ground: Ground, norm: float, task: Task, weights: Weights | None = None) -> Classifier:
        check, values = self.plugin.plugin.check, self.plugin.values
        if self.plugin.plugin.kind == "model":
            if check:
                check(task, **values)
            return build_model(self.registry, self.plugin, task, weights)
        if check:
            check(ground.threat(norm), task.dimension, **values)
        return build_defense(self.plugin, ground.setting(norm, task))
