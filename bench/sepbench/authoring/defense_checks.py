"""The optional protocols of a defense. Each function is a check of its name, skipped where it is not offered."""

import torch
from scipy.special import bdtrc

from sepbench.authoring.classifier_checks import answers
from sepbench.authoring.trial import POINTS, Ground, Trial, require
from sepbench.contracts.errors import FalseCertificate, NotApplicable
from sepbench.contracts.geometry import length, norm_name, sample_ball, shrink
from sepbench.contracts.protocols import (
    Certifier,
    Differentiable,
    Logits,
    Measured,
    Partitioned,
    Redrawable,
    Searchable,
    Tuned,
)
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.target import ask
from sepbench.plugins.registry import default_name
from sepbench.plugins.specs import Bound
from sepbench.results.flags import MEANINGS
from sepbench.scoring.candidates import shaped
from sepbench.scoring.contestant import ChangedData, Contestant
from sepbench.scoring.harness import face
from sepbench.scoring.ledger import Ledger
from sepbench.scoring.memory import Stateful
from sepbench.scoring.provers import Provers
from sepbench.scoring.stages import Chunk

_BAD_LUCK = 1e-3
_DIRECTIONS = 64


def certificate(trial: Trial) -> None:
    """The strong adversary attacks every certified point, in each norm that has a certificate."""
    if not isinstance(trial.classifier, Certifier):
        raise NotApplicable("no certify method")

    def attack(norm: float) -> None:
        if check := trial.plugin.plugin.check:
            check(trial.ground.threat(norm), trial.ground.task.dimension, **trial.plugin.values)
        attack_certificate(
            trial, trial.ground, norm, trial.plugin, trial.registry.bind("verifier", default_name("verifier"))
        )

    trial.in_each_norm(attack)


def attack_certificate(trial: Trial, ground: Ground, norm: float, defense: Bound, verifier: Bound) -> None:
    """Prove what can be proved, then attack every point as if nothing had been."""
    contestant, points, where = _examined(ground, norm, defense), ground.points, f"in ℓ{norm_name(norm)}"
    if contestant.flags:
        raise NotApplicable(f"its answers are not fixed: {', '.join(sorted(contestant.flags))}")
    ledger = Ledger(contestant.judge, points, contestant.setting.threat, contestant.setting.box)
    provers, chunk = Provers.of(contestant, [verifier], 0, counts=False), Chunk(ledger, contestant.target(points), 0)
    try:
        provers.bound(chunk)
        provers.search(chunk)
        claimed = ledger.proofs.lower > 0
        if not claimed.any():
            raise NotApplicable("it certifies no point here")
        found = face(contestant, [trial.registry.bind("attack", default_name("attack"))], (), points)
    except FalseCertificate as error:
        raise AssertionError(f"{where}, {error}.") from None
    except Stateful:
        raise AssertionError(f"{where}, asking for a certificate changed its answers.") from None
    lower, upper, alpha = ledger.proofs.lower, found.arrays["upper"], ledger.proofs.alpha
    if broken := (claimed & (upper <= lower)).nonzero()[:, 0].tolist():
        row = broken[0]
        require(
            alpha, f"{where}, it certified point {row} to {lower[row]:.6g}, but there is an error at {upper[row]:.6g}."
        )
        require(
            bdtrc(len(broken) - 1, int(claimed.sum()), alpha) > _BAD_LUCK,
            f"{where}, {len(broken)} certificates were broken: too many for alpha={alpha:g}.",
        )


def _examined(ground: Ground, norm: float, defense: Bound) -> Contestant:
    try:
        contestant = Contestant.of(ground.copied(), ground.base, defense, ground.threat(norm), seed=0)
    except ChangedData:
        raise NotApplicable("it changes its data, which another check reports") from None
    contestant.watch_memory(ground.points)
    contestant.examine(ground.points)
    return contestant


def memory(trial: Trial) -> None:
    """An answer does not depend on what was asked before, and the defense does not fetch the test points."""
    for flag in sorted({"stateful", "read-test-points"} & _examined(trial.ground, trial.norm, trial.plugin).flags):
        raise AssertionError(MEANINGS[flag])


def gradients(trial: Trial) -> None:
    if not isinstance(trial.classifier, Differentiable):
        raise NotApplicable("no logits method")
    require_gradients(trial, trial.classifier.logits)


def require_gradients(trial: Trial, logits: Logits) -> None:
    x, classes = trial.probes[:POINTS].clone().requires_grad_(), trial.ground.base.classes
    with torch.enable_grad():
        scores = logits(x)
        require(scores.shape == (len(x), classes), f"logits has shape {tuple(scores.shape)}, not {len(x), classes}.")
        require(scores.requires_grad, "torch cannot differentiate its logits. Is the input detached?")
        (gradient,) = torch.autograd.grad(scores[:, 0].sum(), x, materialize_grads=True)
    require(gradient.isfinite().all() and gradient.any(), "the gradient of its logits is zero or not finite.")


def candidates(trial: Trial) -> None:
    if not isinstance(trial.classifier, Searchable):
        raise NotApplicable("no candidates method")
    points = trial.ground.points
    shaped(trial.classifier.candidates(points.x, points.y, trial.ground.threat(trial.norm)), points.x, "candidates")
    require(torch.equal(points.x, trial.ground.points.x), "candidates changed its input in place.")


def cells(trial: Trial) -> None:
    """A cell has one label, and a ball smaller than a point's padding stays in its cell."""
    classifier, x, task = trial.classifier, trial.ground.points.x, trial.ground.task
    if not isinstance(classifier, Partitioned):
        raise NotApplicable("no cells and padding methods")
    padding = classifier.padding(x.clone(), trial.norm)
    require(padding.shape == (len(x),), f"padding has shape {tuple(padding.shape)}, not ({len(x)},).")
    radius = 0.99 * padding.clamp(0, float(length(x - x[0], trial.norm).max()))
    steps = sample_ball(_DIRECTIONS * len(x), task.dimension, trial.norm, generator_for("cells")).view(-1, *x.shape)
    steps *= (radius / length(steps, trial.norm))[..., None]
    near = torch.cat([x, shrink(x, x + steps, radius, trial.norm, task.box).flatten(0, 1)])
    inputs = torch.cat([near, trial.probes])
    ids = classifier.cells(inputs.clone())
    require(ids.shape == (len(inputs),), f"cells has shape {tuple(ids.shape)}, not ({len(inputs)},).")
    labelled = torch.stack([ids, ask(classifier, inputs, trial.ground.base.classes)], 1)[ids != -1]
    require(len(labelled.unique(dim=0)) == len(labelled[:, 0].unique()), "two inputs of one cell got different labels.")
    require(
        (ids[: len(near)].view(-1, len(x)) == ids[: len(x)]).all(), "a ball within a point's padding left its cell."
    )


def redraw(trial: Trial) -> None:
    classifier = trial.classifier
    if not isinstance(classifier, Redrawable):
        raise NotApplicable("no redraw method")
    before = answers(trial, classifier)
    first, _, again = (answers(trial, classifier.redraw(generator_for("redraw", i))) for i in (0, 1, 0))
    require(torch.equal(first, again), "two draws from one seed answer differently.")
    require(torch.equal(before, answers(trial, classifier)), "redraw changed the classifier. Return a new one.")


def reported_values(trial: Trial) -> None:
    classifier = trial.classifier
    if not isinstance(classifier, Tuned | Measured):
        raise NotApplicable("no chosen or statistics method")
    chosen = dict(classifier.chosen()) if isinstance(classifier, Tuned) else {}
    figures = dict(classifier.statistics(trial.ground.points.x)) if isinstance(classifier, Measured) else {}
    require(all(isinstance(v, int | float | str) for v in chosen.values()), "chosen must give numbers or text.")
    require(all(isinstance(v, int | float) for v in figures.values()), "statistics must give plain numbers.")


TESTS = (memory, certificate, gradients, candidates, cells, redraw, reported_values)
