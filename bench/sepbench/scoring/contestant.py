"""Builds a job's defense, and finds out how its answers count and whether its certificate is sepbench's own."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from sepbench.contracts.errors import PluginError
from sepbench.contracts.geometry import Threat
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Certifier, Classifier, Redrawable, Sampled, Searchable
from sepbench.contracts.randomness import draw_seed, generator_for
from sepbench.contracts.setting import Setting
from sepbench.contracts.target import Target
from sepbench.contracts.task import Split, Task
from sepbench.plugins.building import build_defense, loaded_tasks
from sepbench.plugins.origin import is_built_in
from sepbench.plugins.specs import Bound
from sepbench.plugins.weights import Weights, fitter
from sepbench.results.header import Job
from sepbench.scoring.diagnostics import PROBES, examine, is_repeatable, probes
from sepbench.scoring.fingerprint import defense_fingerprint
from sepbench.scoring.judge import Judge
from sepbench.scoring.leaks import holds_test_points, marks
from sepbench.scoring.memory import Watch
from sepbench.scoring.work import affordable, chunks


class ChangedData(PluginError):
    """The defense changed the setting's data in place."""


def is_ours(bound: Bound) -> bool:
    """Whether the plugin is sepbench's own. A user's wrapper is not, even if `functools.wraps` copied our name."""
    return is_built_in(bound.plugin.factory) and not hasattr(bound.plugin.factory, "__wrapped__")


@dataclass(eq=False)
class Contestant:
    """A built defense. Call `watch_memory` before it is asked anything, and `examine` before it is attacked."""

    defense: Bound
    setting: Setting
    seed: int
    judge: Judge
    drew: bool = True
    """False if building the defense drew no random number, so that every draw is the same."""
    flags: set[str] = field(default_factory=set)
    watch: Watch | None = None
    base_errors: Tensor | None = None
    """(n, d) the base model's adversarial examples, which an outside defense is asked before any clean point."""
    fresh_noise: bool = True
    _exposed: "_WithoutStandIn | None" = None

    @classmethod
    def build(cls, job: Job, task: Task, base: Model, defense: Bound, weights: Weights | None = None) -> "Contestant":
        """`sepbench verify` gets the same classifier from the same job. Modules that it fits go into `weights`."""
        who = job.identity
        threat = Threat.of(who.norm, job.eps, oblivious=who.oblivious, rejection=who.rejection)
        return cls.of(task, base, defense, threat, who.seed, weights)

    @classmethod
    def of(
        cls, task: Task, base: Model, defense: Bound, threat: Threat, seed: int, weights: Weights | None = None
    ) -> "Contestant":
        setting = Setting.of(task, base, threat, generator_for("defense", seed))
        stored, drew = {} if weights is None else weights, False

        def watched(given: Setting) -> Classifier:
            nonlocal drew
            before = _random_state(given.generator)
            classifier: Classifier = defense(replace(given, fit=fitter(stored, seed, given.device)))
            drew = _random_state(given.generator) != before or bool(stored)
            return classifier

        lent = marks(setting)
        with loaded_tasks() as loaded:
            judge = Judge(build_defense(watched, setting), setting.classes)
        if not all(map(torch.equal, lent, marks(setting))):
            raise ChangedData("the defense changed the setting's data, which attacks and the floor use. Change a copy.")
        peeked = any(torch.equal(other.test.x[:8].cpu(), task.test.x[:8].cpu()) for other in loaded)
        return cls(defense, setting, seed, judge, drew, {"read-test-points"} if peeked else set())

    @property
    def classifier(self) -> Classifier:
        return self.judge.classifier

    @property
    def built_in(self) -> bool:
        return is_ours(self.defense)

    @property
    def model(self) -> Model | None:
        """The model whose answers are exactly the defense's, if there is one."""
        return self.classifier if type(self.classifier) is Model else None

    def fingerprint(self) -> str:
        """Of an outside defense that has not been asked anything. A job's key says all there is of a built-in one."""
        return "" if self.built_in else defense_fingerprint(self.classifier, self.setting)

    @property
    def trusted(self) -> bool:
        """Whether all the code that is shown the test points' labels is sepbench's own."""
        source = self.model and self.model.source
        return self.built_in and not (isinstance(source, Certifier | Searchable) and not is_built_in(type(source)))

    def certifier(self) -> Certifier | None:
        """The classifier, if it has a certificate of its own.

        A sampled defense certifies on an independent draw, since its answers would otherwise share the proof's noise.
        """
        offers: object = self.classifier
        if self.fresh_noise and self.judge.sampled and self.trusted and isinstance(offers, Redrawable):
            offers = offers.redraw(generator_for("proof", self.seed))
        return offers if isinstance(offers, Certifier) and not self.judge.random else None

    def watch_memory(self, points: Split) -> None:
        """Start the tests for answers that depend on earlier queries. Under a built-in defense, test the base model."""
        setting = self.setting
        if self.trusted and not self.model:
            self.watch = Watch(setting.base, setting, lambda: setting.base)
            return
        self.watch = Watch(self.classifier, setting, self._again)
        if not self.trusted:
            if self.watch.snapshot and holds_test_points(self.watch.snapshot.arrays, points.x, setting):
                self.flags.add("read-test-points")
            self.base_errors = self.watch.prime(points[chunks(len(points), setting.dimension)[0]])

    def examine(self, points: Split) -> None:
        """Find out whether answers are random, sampled, or dependent on the batch or on earlier queries."""
        self.judge, flags = examine(self.classifier, self.setting, points, trusted=self.trusted)
        self.flags |= flags
        if self.judge.random or "batch-dependent" in flags:
            self.watch = None
        elif self.watch and self.watch.classifier is self.classifier:
            self.watch.sampled = self.judge.sampled
        elif self.watch:
            base, x = self.setting.base, points.x[: max(2, affordable(PROBES, self.setting))]
            self.watch = self.watch if is_repeatable(base, probes(base, x, base.classes), base.classes) else None
        if self.watch and (self.watch.changed() or self.watch.depends_on_order(points.x)):
            self.flags.add("stateful")

    @property
    def unchecked_stand_in(self) -> bool:
        """Whether attacks query an outside defense's `stand_in`, which may be unlike the defense itself."""
        return self.judge.sampled and not self.trusted

    def target(self, points: Split) -> Target:
        """The defense as stages see it. They get a copy of the `points`, which they are free to spoil."""
        classifier, copy = self.exposed(self.classifier), points[torch.arange(len(points), device=points.y.device)]
        return Target(classifier, self.setting, copy, model=self.model, random=self.judge.random)

    def exposed(self, classifier: Classifier) -> Classifier:
        """The defense, or a draw of it, as attacks get it. Its `stand_in` is hidden unless it proved to be sampled."""
        if self.judge.sampled or not isinstance(classifier, Sampled):
            return classifier
        if self._exposed is None or self._exposed.answer is not classifier:
            offers = {name: getattr(classifier, name, None) for name in ("logits", "candidates")}
            self._exposed = _WithoutStandIn(answer=classifier, **offers)
        return self._exposed

    def draw(self, generator: torch.Generator) -> Classifier:
        """An independent draw: by `redraw` if the defense has one, else by building it again."""
        if isinstance(self.classifier, Redrawable):
            return self.classifier.redraw(generator)
        if not self.drew:
            return self.classifier
        return build_defense(self.defense, replace(self.setting, generator=generator_for(draw_seed(generator))))

    def secret(self, point: int, x: Tensor) -> tuple[Judge, Tensor]:
        """Against an oblivious adversary: the draw that answers for one test point `x` (1, d), and its answer there."""
        judge = self.unasked(point)
        return judge, judge.labels(x)

    def unasked(self, point: int) -> Judge:
        """The draw of `secret`, before it has been asked anything."""
        return replace(self.judge, classifier=self.draw(generator_for("secret", self.seed, point)))

    def _again(self) -> Classifier:
        """The same defense, built anew."""
        fit = fitter({}, self.seed, self.setting.device)
        return build_defense(
            self.defense, replace(self.setting, generator=generator_for("defense", self.seed), fit=fit)
        )


class _WithoutStandIn(SimpleNamespace):
    """A defense's answers, `logits` and `candidates`, and nothing else."""

    answer: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.answer(x)


def _random_state(generator: torch.Generator) -> tuple[object, ...]:
    states = (generator.get_state(), torch.get_rng_state())
    return (*(state.numpy().tobytes() for state in states), repr(np.random.get_state()), random.getstate())
