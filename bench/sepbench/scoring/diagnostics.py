"""Finds out what kind of classifier a defense is: whether an answer depends on the input alone."""

import math

import torch
from torch import Tensor

from sepbench.contracts.geometry import length, sample_ball, shrink
from sepbench.contracts.protocols import ABSTAIN, Classifier, Sampled
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.setting import Setting
from sepbench.contracts.target import ask
from sepbench.contracts.task import Split
from sepbench.scoring.judge import Judge
from sepbench.scoring.work import affordable

PROBES = 32
_COARSE, FINE = 6, 14
"""Halvings that end near a change of label, and on it."""


def examine(classifier: Classifier, setting: Setting, points: Split, *, trusted: bool) -> tuple[Judge, set[str]]:
    """The rules by which to judge `classifier`, and the flags that it has earned before any attack."""
    classes, threat = setting.classes, setting.threat
    points = points[: max(2, affordable(PROBES, setting))]
    sampled = isinstance(classifier, Sampled)
    quick = classifier.stand_in() if isinstance(classifier, Sampled) else classifier
    x = probes(quick, points.x, classes)
    repeatable = is_repeatable(classifier, x[:8] if sampled else x, classes)
    flags = {"batch-dependent"} if repeatable and depends_on_batch(quick, x, classes) else set()
    rejection = threat.rejection == "allowed"
    if not trusted and (sampled or rejection):
        abstains = abstains_on_noise(classifier, setting, points)
        flags |= {"rejects-noise"} if abstains and rejection else set()
        # A Monte Carlo test abstains near its decision boundaries only. Any other abstention counts as an error.
        sampled = sampled and not abstains and doubts_at_boundaries(classifier, points.x[: PROBES // 4], classes)
    judge = Judge(classifier, classes, repeatable, sampled, rejection, trusted, setting.threat.rules.target)
    return judge, flags | ({"undeclared-randomness"} if judge.random else set())


def probes(classifier: Classifier, x: Tensor, classes: int) -> Tensor:
    """Some of `x`, and points between them near a change of label, where an unsteady answer shows most."""
    return torch.cat([*straddle(classifier, x[:PROBES], classes, _COARSE), x[:PROBES]])


def straddle(classifier: Classifier, x: Tensor, classes: int, halvings: int) -> tuple[Tensor, Tensor]:
    """Close pairs on the lines between neighbouring rows of `x`, on either side of a change of label if it has one."""
    low, high = x, x.roll(1, 0)
    label = ask(classifier, low, classes)
    for _ in range(halvings):
        middle = (low + high) / 2
        same = (ask(classifier, middle, classes) == label)[:, None]
        low, high = middle.where(same, low), high.where(same, middle)
    return low, high


def is_repeatable(classifier: Classifier, x: Tensor, classes: int) -> bool:
    first = ask(classifier, x, classes)
    return all(torch.equal(first, ask(classifier, x, classes)) for _ in range(2))


def depends_on_batch(classifier: Classifier, x: Tensor, classes: int) -> bool:
    """Whether answers change in batches of one label, in reverse order, or one at a time."""
    whole = ask(classifier, x, classes)
    groups = [*whole.argsort(stable=True).flip(0).chunk(4), *torch.arange(0, len(x), 8, device=x.device).split(1)]
    return any(not torch.equal(ask(classifier, x[rows], classes), whole[rows]) for rows in groups)


def differ(a: Tensor, b: Tensor, *, sampled: bool) -> bool:
    """Whether two passes over the same inputs show two classifiers. If `sampled`, by more than chance."""
    if not sampled:
        return not torch.equal(a, b)
    contradicted = int(((a != b) & (a != ABSTAIN) & (b != ABSTAIN)).sum())
    wavered, net = int(((a == ABSTAIN) != (b == ABSTAIN)).sum()), abs(int((a == ABSTAIN).sum() - (b == ABSTAIN).sum()))
    return contradicted > 1 + len(a) / 100 or net > max(len(a) / 4, 4 * math.sqrt(wavered))


def doubts_at_boundaries(classifier: Classifier, x: Tensor, classes: int) -> bool:
    """Whether it answers some of `x`, and between them abstains before it turns from one label to another."""
    low, high = (ask(classifier, side, classes) for side in straddle(classifier, x, classes, FINE))
    sharp = (low != high) & (low != ABSTAIN) & (high != ABSTAIN)
    return bool((ask(classifier, x, classes) != ABSTAIN).any()) and int(sharp.sum()) <= int((low != high).sum()) / 2


def abstains_on_noise(classifier: Classifier, setting: Setting, points: Split) -> bool:
    """Whether most right answers become abstentions under noise of the least ε, a tenth of it, or the largest."""
    least = next(filter(None, setting.threat.eps), 0.0)
    sizes = dict.fromkeys((least / 10, least, setting.threat.reach))
    x, norm = points.x[ask(classifier, points.x, setting.classes) == points.y], setting.threat.norm
    noise = sample_ball(len(x), x.shape[1], norm, generator_for("noise")).to(x.device)
    noise /= length(noise, norm)[:, None]
    moved = (shrink(x, x + size * noise, size, norm, setting.box) for size in sizes)
    return any(2 * int((ask(classifier, each, setting.classes) == ABSTAIN).sum()) > len(x) for each in moved)
