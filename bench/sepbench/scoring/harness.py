"""Scores one defense against one adversary, over a grid of ε."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from sepbench.contracts.adversary import Oblivious
from sepbench.contracts.errors import FalseCertificate, Unfaithful
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier, Measured, Partitioned, Tuned
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.task import Split, Task
from sepbench.host.quiet import alone, clock
from sepbench.plugins.specs import Bound, format_params
from sepbench.plugins.weights import Weights
from sepbench.results.archive import Arrays
from sepbench.results.header import Job, Level, Score, Timing
from sepbench.results.rows import broken_in
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.fidelity import held_to_original
from sepbench.scoring.findings import Findings
from sepbench.scoring.floor import Conflicts, conflicts_at_each_eps
from sepbench.scoring.history import History
from sepbench.scoring.lineup import line_up
from sepbench.scoring.memory import Stateful
from sepbench.scoring.oblivious import face_oblivious
from sepbench.scoring.picture import picture
from sepbench.scoring.strong import USUAL, Course, face_strong
from sepbench.scoring.timing import time_queries
from sepbench.scoring.work import chunks
from sepbench.separation.whole import floor_of_all


def score(
    job: Job,
    task: Task,
    base: Model,
    defense: Bound,
    attacks: Sequence[Bound],
    verifiers: Sequence[Bound] = (),
    weights: Weights | None = None,
    history: History | None = None,
) -> tuple[Score, Arrays]:
    """Raises `NotApplicable`, `PluginError`, or whatever a plugin raises.

    A defense whose certificate proves false, or changes its answers, is built anew and attacked without any proof. It
    keeps that row, with a flag.
    """
    weights = {} if weights is None else weights
    try:
        return _score(job, task, base, defense, attacks, verifiers, weights, history)
    except FalseCertificate as error:
        flag, evidence = "false-certificate", f"defense {job.identity.label!r} has a false certificate: {error}."
    except Stateful:
        flag, evidence = "stateful", ""
    found, arrays = _score(job, task, base, defense, attacks, (), weights, None)
    flags = tuple(sorted({*found.flags, flag}))
    return found.model_copy(update={"flags": flags, "false_certificate": evidence}), arrays


def face(
    contestant: Contestant, attacks: Sequence[Bound], verifiers: Sequence[Bound], points: Split, course: Course = USUAL
) -> Findings:
    """Run the row's attacks and verifiers on an examined defense."""
    adversary = line_up(attacks, contestant.setting, len(points), contestant.seed)
    if isinstance(adversary, Oblivious):
        return face_oblivious(adversary, contestant, points)
    standalone = all(attack.plugin.standalone for attack in attacks)
    try:
        with held_to_original(contestant if verifiers else None, points):
            return face_strong(adversary, verifiers, contestant, points, course, standalone=standalone)
    except Unfaithful as fault:
        contestant.flags.add(fault.flag)
        return face(contestant, attacks, (), points, replace(course, history=None))


def examined(contestant: Contestant, points: Split) -> Timing:
    """Time a defense that has not been asked anything yet, and find out what kind it is."""
    contestant.watch_memory(points)
    with alone() as undisturbed:
        timing = time_queries(contestant.classifier, contestant.setting.base, points.x)
    contestant.flags |= set() if undisturbed else {"timing-contended"}
    contestant.examine(points)
    return timing


def statistics_of(classifier: Classifier, points: Split) -> str:
    if not isinstance(classifier, Measured):
        return ""
    figures = classifier.statistics(points.x.clone())
    return format_params({name: float(f"{value:.6g}") for name, value in figures.items()})


def _score(
    job: Job,
    task: Task,
    base: Model,
    defense: Bound,
    attacks: Sequence[Bound],
    verifiers: Sequence[Bound],
    weights: Weights,
    history: History | None,
) -> tuple[Score, Arrays]:
    points, seed, start = task.test[: job.points], job.identity.seed, clock()
    contestant = Contestant.build(job, task, base, defense, weights)
    fit_s = clock() - start
    fingerprint = contestant.fingerprint() if history else ""
    classifier, threat = contestant.classifier, contestant.setting.threat
    with global_seed(seed_of("harness", seed)):
        timing = examined(contestant, points)
        findings = face(
            contestant,
            attacks,
            verifiers,
            points,
            Course(narrow=job.curve, history=history and history.of(fingerprint)),
        )
        statistics = statistics_of(classifier, points)
        arrays = findings.numpy() | _descriptions(contestant, task, points)
    judge, levels = contestant.judge, []
    for level, found in enumerate(conflicts_at_each_eps(points, threat, task.box, relaxed=judge.random)):
        findings = _without_conflicts(findings, arrays, level, found)
        whole = floor_of_all(task, threat.at(found.eps), relaxed=judge.random)
        fixed = not (threat.oblivious or judge.random)
        levels.append(
            Level(
                separation=found.floor.lower,
                separation_upper=found.floor.upper,
                closed_form=task.closed_form and task.closed_form(threat.norm, found.eps * threat.conflict_scale),
                implied=found.implied(broken_in(arrays, level)) if fixed else 0,
                separation_all=whole.lower,
                n_all=whole.n,
            )
        )
    flags = {
        *contestant.flags,
        *findings.flags,
        *(contestant.model or base).flags,
    }
    scored = Score(
        levels=tuple(levels),
        alpha=findings.alpha,
        steps=findings.steps,
        sample=findings.sample,
        together=findings.together,
        flags=tuple(sorted(flags)),
        repeatable=judge.repeatable,
        chosen=format_params(classifier.chosen()) if isinstance(classifier, Tuned) else "",
        statistics=statistics,
        timing=timing,
        fit_s=fit_s,
        provers=findings.provers,
        claimed=findings.claimed,
        sampled=judge.sampled,
        draws=findings.draws,
        continued=findings.continued,
        fingerprint=fingerprint,
    )
    if not job.proofs:
        return scored, arrays
    from sepbench.scoring.proofs import with_proofs  # The checker needs onnx, which is optional.

    with global_seed(seed_of("proofs", seed)):
        return with_proofs(scored, arrays, contestant, verifiers, points)


def _descriptions(contestant: Contestant, task: Task, points: Split) -> Arrays:
    """The arrays that no stage has a say in."""
    classifier, setting, n = contestant.classifier, contestant.setting, len(points)
    tensors = {
        "index": torch.arange(n) if task.index is None else task.index[:n],
        "base": torch.cat([setting.base(points.x[rows]) for rows in chunks(n, task.dimension)]),
    }
    fixed = not setting.threat.oblivious
    if fixed and isinstance(classifier, Partitioned):
        tensors["padding"] = classifier.padding(points.x.clone(), setting.threat.norm)
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    if fixed and task.dimension == 2 and contestant.seed == 0:
        arrays |= picture(contestant.target(points), setting.threat.reach)
    return arrays


def _without_conflicts(findings: Findings, arrays: Arrays, level: int, found: Conflicts) -> Findings:
    """Withdraw the certificates of points that conflict with each other. Raises for deterministic ones."""
    if "certified" not in arrays or not len(pairs := found.among(arrays["certified"][level])):
        return findings
    if findings.alpha == 0:
        a, b = pairs[0]
        raise FalseCertificate(f"it certified points {a} and {b} at eps={found.eps:g}, but they conflict")
    rows = np.unique(pairs)
    arrays["radius"][rows], arrays["prover"][rows], arrays["certified"][:, rows] = 0, -1, False
    return replace(findings, flags=findings.flags | {"certificate-broken"})
