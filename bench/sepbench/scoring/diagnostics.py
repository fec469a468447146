"""Finds out what kind of classifier a defense is: whether an answer depends on the input alone."""

from collections.abc import Iterable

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
_HALVINGS = 6
_NOISE = (0.1, 1.0)
"""Sizes of harmless noise, as shares of the smallest ε."""


def examine(classifier: Classifier, setting: Setting, points: Split, *, trusted: bool) -> tuple[Judge, set[str]]:
    """The rules by which to judge `classifier`, and the flags that it has earned before any attack."""
    classes, threat = setting.classes, setting.threat
    points = points[: max(2, affordable(PROBES, setting))]
    sampled = isinstance(classifier, Sampled)
    quick = classifier.stand_in() if isinstance(classifier, Sampled) else classifier
    x = probes(quick, points.x, classes)
    repeatable = is_repeatable(classifier, x[:8] if sampled else x, classes)
    flags = {"batch-dependent"} if repeatable and depends_on_batch(quick, x, classes) else set()
    smallest, rejection = next(filter(None, threat.eps), 0.0), threat.rejection == "allowed"
    if rejection and not trusted and abstains_on_noise(classifier, setting, points, [_NOISE[0] * smallest]):
        flags.add("rejects-noise")
    if sampled and not trusted:
        # A Monte Carlo test is in doubt only near a boundary. Abstaining everywhere else is an answer.
        sizes = [*(share * smallest for share in _NOISE), threat.reach]
        sampled = not abstains_on_noise(classifier, setting, points, sizes)
    judge = Judge(classifier, classes, repeatable, sampled, rejection, trusted)
    return judge, flags | ({"undeclared-randomness"} if judge.random else set())


def probes(classifier: Classifier, x: Tensor, classes: int) -> Tensor:
    """Some of `x`, and points between them near a change of label, where an unsteady answer shows most."""
    return torch.cat([*straddle(classifier, x[:PROBES], classes, _HALVINGS), x[:PROBES]])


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


def abstains_on_noise(classifier: Classifier, setting: Setting, points: Split, sizes: Iterable[float]) -> bool:
    """Whether random noise of any of these `sizes` turns most of the right answers into abstentions."""
    x, norm = points.x[ask(classifier, points.x, setting.classes) == points.y], setting.threat.norm
    noise = sample_ball(*x.shape, norm, generator_for("noise")).to(x.device)
    noise /= length(noise, norm)[:, None]
    moved = (shrink(x, x + size * noise, size, norm, setting.box) for size in sizes)
    return any(2 * int((ask(classifier, each, setting.classes) == ABSTAIN).sum()) > len(x) for each in moved)
