"""A job's defense, built and examined: how its answers count, and whose word its certificate is."""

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
from sepbench.scoring.judge import Judge
from sepbench.scoring.leaks import holds_test_points, marks
from sepbench.scoring.memory import Watch
from sepbench.scoring.work import affordable, chunks


class ChangedData(PluginError):
    """The defense wrote to data that it was only lent."""


def is_ours(bound: Bound) -> bool:
    """Whether the plugin is sepbench's own. A wrapper is not, though `functools.wraps` gives it the module's name."""
    return is_built_in(bound.plugin.factory) and not hasattr(bound.plugin.factory, "__wrapped__")


@dataclass(eq=False)
class Contestant:
    """Call `greet` before the classifier is asked anything, and `examine` before it is attacked."""

    defense: Bound
    setting: Setting
    seed: int
    judge: Judge
    drew: bool = True
    """False if building the defense drew no random number, so that every draw is the same."""
    flags: set[str] = field(default_factory=set)
    watch: Watch | None = None
    ambush: Tensor | None = None
    _literal: "_Literal | None" = None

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

    @property
    def trusted(self) -> bool:
        """Whether all the code that is shown the test points' labels is sepbench's own."""
        source = self.model and self.model.source
        return self.built_in and not (isinstance(source, Certifier | Searchable) and not is_built_in(type(source)))

    def certifier(self, *, fresh_noise: bool = True) -> Certifier | None:
        """Who offers a certificate of its own. Noise that has made a certificate must not be what judges it."""
        offers: object = self.classifier
        if fresh_noise and self.judge.sampled and self.trusted and isinstance(offers, Redrawable):
            offers = offers.redraw(generator_for("proof", self.seed))
        return offers if isinstance(offers, Certifier) and not self.judge.random else None

    def greet(self, points: Split) -> None:
        """Set up the tests for a defense that remembers. Of sepbench's own, only the base model is in doubt."""
        setting = self.setting
        if self.trusted and not self.model:
            self.watch = Watch(setting.base, setting, lambda: setting.base)
            return
        self.watch = Watch(self.classifier, setting, self._again)
        if not self.trusted:
            if self.watch.snapshot and holds_test_points(self.watch.snapshot.arrays, points.x, setting):
                self.flags.add("read-test-points")
            self.ambush = self.watch.ambush(points[chunks(len(points), setting.dimension)[0]])

    def examine(self, points: Split) -> None:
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
        """Whether attacks meet a stand-in that only the defense's author vouches for."""
        return self.judge.sampled and not self.trusted

    def target(self, points: Split) -> Target:
        classifier = self.exposed(self.classifier)
        return Target(classifier, self.setting, points, model=self.model, random=self.judge.random)

    def exposed(self, classifier: Classifier) -> Classifier:
        """The defense, or a draw of it, as attacks get it: without a stand-in that it has not earned."""
        if self.judge.sampled or not isinstance(classifier, Sampled):
            return classifier
        if self._literal is None or self._literal.answer is not classifier:
            offers = {name: getattr(classifier, name, None) for name in ("logits", "candidates")}
            self._literal = _Literal(answer=classifier, **offers)
        return self._literal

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
        """That draw, before it has been shown its point."""
        return replace(self.judge, classifier=self.draw(generator_for("secret", self.seed, point)))

    def _again(self) -> Classifier:
        fit = fitter({}, self.seed, self.setting.device)
        return build_defense(
            self.defense, replace(self.setting, generator=generator_for("defense", self.seed), fit=fit)
        )


class _Literal(SimpleNamespace):
    """A defense that offers a stand-in but is no Monte Carlo test, without that stand-in."""

    answer: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.answer(x)


def _random_state(generator: torch.Generator) -> tuple[object, ...]:
    states = (generator.get_state(), torch.get_rng_state())
    return (*(state.numpy().tobytes() for state in states), repr(np.random.get_state()), random.getstate())
