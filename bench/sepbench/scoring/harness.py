"""Scores one defense against one adversary, over a grid of ε."""

import random
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from sepbench.contracts.adversary import Oblivious, Target
from sepbench.contracts.errors import FalseCertificate
from sepbench.contracts.geometry import Threat, parse_norm
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier, Measured, Partitioned, Sampled, Tuned
from sepbench.contracts.randomness import generator_for, global_seed, seed_of
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split, Task
from sepbench.host.quiet import alone, clock
from sepbench.plugins.building import build_defense
from sepbench.plugins.specs import Bound, format_params
from sepbench.results.record import Arrays, Job, Level, Score
from sepbench.scoring.diagnostics import depends_on_batch, is_repeatable, probes
from sepbench.scoring.judge import Judge
from sepbench.scoring.lineup import line_up
from sepbench.scoring.oblivious import Draws, face_oblivious
from sepbench.scoring.picture import picture
from sepbench.scoring.strong import face_strong
from sepbench.scoring.timing import time_queries
from sepbench.separation.estimate import estimate_separation

Defense = Callable[[Setting], Classifier]


def fit(job: Job, task: Task, base: Model, defense: Defense) -> Draws:
    """Build the job's defense. `sepbench verify` gets the same one from the same job."""
    who = job.identity
    threat = Threat.of(who.norm, job.eps, oblivious=who.oblivious)
    setting = Setting.of(task, base, threat, generator_for("defense", who.seed))
    drew = False

    def watched(setting: Setting) -> Classifier:
        nonlocal drew
        before = _random_state(setting.generator)
        classifier = defense(setting)
        drew = _random_state(setting.generator) != before
        return classifier

    judge = Judge(build_defense(watched, setting), task.classes)
    return Draws(defense, judge, setting, who.seed, drew)


def score(job: Job, task: Task, base: Model, defense: Defense, attacks: Sequence[Bound]) -> tuple[Score, Arrays]:
    """Raises `NotApplicable`, `PluginError`, or whatever a plugin raises."""
    points, seed, norm = task.test[: job.points], job.identity.seed, parse_norm(job.identity.norm)
    floors = [estimate_separation(points.x, points.y, eps, norm) for eps in job.eps]
    start = clock()
    draws = fit(job, task, base, defense)
    fit_s = clock() - start
    setting, classifier = draws.setting, draws.judge.classifier
    adversary = line_up(attacks, setting, len(points), seed)
    with global_seed(seed_of("harness", seed)):
        with alone() as undisturbed:
            timing = time_queries(classifier, base, points.x)
        judge, flags = _examine(classifier, points, task.classes)
        if isinstance(adversary, Oblivious):
            findings = face_oblivious(adversary, Draws(defense, judge, setting, seed, draws.random), points)
        else:
            try:
                findings = face_strong(adversary, judge, setting, points, seed)
            except FalseCertificate as error:
                raise FalseCertificate(f"defense {job.identity.label!r} has a false certificate: {error}.") from None
        tensors = findings.arrays | {"y": points.y, "base": base(points.x)}
        fixed = not setting.threat.oblivious
        if fixed and isinstance(classifier, Partitioned):
            tensors["padding"] = classifier.padding(points.x.clone(), norm)
        statistics: Mapping[str, float] = (
            classifier.statistics(points.x.clone()) if isinstance(classifier, Measured) else {}
        )
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        if fixed and task.dimension == 2 and seed == 0:
            arrays |= picture(Target(classifier, setting, points), setting.threat.reach)
    levels = [
        Level(
            separation=floor.lower,
            separation_upper=floor.upper,
            closed_form=task.closed_form(norm, floor.eps) if task.closed_form else None,
            implied=implied,
        )
        for floor, implied in zip(floors, findings.implied, strict=True)
    ]
    return Score(
        levels=tuple(levels),
        alpha=findings.alpha,
        steps=findings.steps,
        sample=findings.sample,
        together=findings.together,
        flags=tuple(sorted(flags | findings.flags | (set() if undisturbed else {"timing-contended"}))),
        repeatable=judge.repeatable,
        chosen=format_params(classifier.chosen()) if isinstance(classifier, Tuned) else "",
        statistics=format_params({name: float(f"{value:.6g}") for name, value in statistics.items()}),
        timing=timing,
        fit_s=fit_s,
    ), arrays


def _examine(classifier: Classifier, points: Split, classes: int) -> tuple[Judge, set[str]]:
    """Find out whether answers are a function of the input alone."""
    sampled = isinstance(classifier, Sampled)
    quick = classifier.stand_in() if isinstance(classifier, Sampled) else classifier
    x = probes(quick, points.x, classes)
    repeatable = is_repeatable(classifier, x[:8] if sampled else x, classes)
    flags = set() if repeatable or sampled else {"undeclared-randomness"}
    if repeatable and depends_on_batch(quick, x, classes):
        flags.add("batch-dependent")
    return Judge(classifier, classes, repeatable), flags


def _random_state(generator: torch.Generator) -> tuple[object, ...]:
    states = (generator.get_state(), torch.get_rng_state())
    return (*(state.numpy().tobytes() for state in states), repr(np.random.get_state()), random.getstate())
