"""Holds a record against the same job run again, but for its searches.

A witness speaks for itself. One that was withheld does not, nor does a flag that was taken off or a count of what each
attack found.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sepbench.contracts.adversary import Oblivious
from sepbench.host import provenance
from sepbench.plugins.specs import Bound, Spec
from sepbench.results import flags
from sepbench.results.archive import Arrays
from sepbench.results.header import Header, Score, StepReport, Timing
from sepbench.results.record import Record
from sepbench.results.rows import broken_in
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.findings import Findings
from sepbench.scoring.lineup import attack_methods, line_up
from sepbench.scoring.strong import BASE_ERRORS
from sepbench.scoring.work import chunks
from sepbench.verify.arrays import name_points

_LUCK = 0.02
"""The share of points by which an adversary may do better when it does not take the very same steps."""
_DRIFT = 0.25
"""Likewise the share by which a count for one attack, or a statistic of the defense, may differ."""
_FASTER = 100
"""How many times as fast as here another machine may answer."""


def repeats_exactly(header: Header, score: Score, contestant: Contestant, device: str) -> bool:
    """Whether the job must take the same steps here: on a like processor, with no unseeded noise and no head start."""
    processors = {hardware.partition(",")[0] for hardware in (header.origin.hardware, provenance.hardware())}
    alike = len(processors) == 1 and header.origin.libraries == provenance.libraries()
    seeded = contestant.judge.repeatable and (contestant.trusted or not score.alpha)
    return alike and header.job.device == device == "cpu" and seeded and not score.continued


def is_its_adversary(score: Score, attacks: Sequence[Bound], contestant: Contestant, points: int) -> bool:
    """Whether the record has the steps and budgets of `attacks`."""
    adversary = line_up(attacks, contestant.setting, points, contestant.seed)
    stated = [(step.name, step.budget) for step in score.steps if step.name != BASE_ERRORS]
    return isinstance(adversary, Oblivious) or stated == [
        (each.name, each.budget) for each in attack_methods(adversary)
    ]


def unearned(
    record: Record, score: Score, again: Findings, contestant: Contestant, *, current: bool, exact: bool
) -> Iterator[str]:
    """The adversary of an earlier release is gone, so the current one is held only against its certificate."""
    job, stated, found = record.header.job, record.arrays, again.numpy()
    oblivious, n = job.identity.oblivious, len(stated["y"])
    broken, broken_again = (
        np.stack([broken_in(arrays, level, oblivious=oblivious) for level in range(len(job.eps))])
        for arrays in (stated, found)
    )
    proved = stated.get("certified", np.zeros_like(broken))
    yield from name_points(np.asarray((proved & broken_again).any(0)), "its certificate is false: an attack breaks it")
    if not current:
        return
    if len(again.steps) != len(score.steps):
        yield "it has other steps than its adversary takes"
        return
    luck = 0 if exact else 1 + _LUCK * n
    if not score.draws and (more := int((broken_again.sum(1) - broken.sum(1)).max())) > luck:
        yield f"the adversary that it names breaks {more} more points than it records"
    if not score.continued:
        yield from _miscounted(score, again, 0 if exact else 2 + _DRIFT * n)
    if exact and not oblivious:
        yield from name_points(_miscredited(stated, found, len(score.steps)), "a witness is credited to another stage")
    lacking = set(again.flags) - set(score.flags) - {"witness-lost"}
    if "abstention" in found:
        near, near_again = (arrays["abstention"] <= np.array(job.eps)[:, None] for arrays in (stated, found))
        hidden, hidden_again = ((each & ~broken & ~proved).sum(1) for each in (near, near_again))
        if (hidden_again - hidden > (0 if exact else luck + _DRIFT * hidden_again)).any():
            yield "it lacks the flag abstention-hides-errors, or has too few points unresolved"
        if score.claimed and contestant.judge.repeatable and (proved & near_again).any():
            yield "its certificate stands where the defense abstains"
    # The searches, which were left out here, may have settled the doubts.
    if (broken | proved)[:, chunks(n, contestant.setting.dimension)[0]].all():
        lacking -= flags.ABOUT_THE_ATTACK
    if "radius" in stated and stated["radius"].any() and not score.claimed:
        lacking -= {"no-gradient-or-proof"}
    yield from (f"it lacks the flag {flag}" for flag in sorted(lacking))


def _miscounted(score: Score, again: Findings, slack: float) -> Iterator[str]:
    def apart(a: Sequence[int], b: Sequence[int]) -> bool:
        return any(abs(one - other) > slack for one, other in zip(a, b, strict=True))

    def work(step: StepReport) -> object:
        return step.model_dump(exclude={"seconds"}) if not slack else step.access

    if apart((score.sample, *score.together), (again.sample, *again.together)):
        yield f"its audit has {again.sample} points, of which the attacks break {list(again.together)}"
    for step, other in zip(score.steps, again.steps, strict=True):
        if apart((step.tried, *step.alone), (other.tried, *other.alone)) or work(step) != work(other):
            yield f"the attack {step.name} does other work, or finds other errors, than it records"


def _miscredited(stated: Arrays, found: Arrays, attacks: int) -> NDArray[np.bool_]:
    """(n,) the points whose witness is neither from the same stage as here, nor a nearer one from a search."""
    finder, finder_again = np.full((2, len(stated["y"])), -1)
    finder[stated["witness_point"]] = stated["witness_step"]
    finder_again[found["witness_point"]] = found["witness_step"]
    searched = (finder >= attacks) & (stated["upper"] < found["upper"])
    return np.asarray((finder >= 0) & (finder != finder_again) & ~searched)


def mistimed(score: Score, measured: Timing, contestant: Contestant) -> Iterator[str]:
    """Evaluations are counted again. Of times, only what no machine could do is caught."""
    stated, tolerance = score.timing, 1e-6 if contestant.judge.repeatable else 1.0
    for name in ("base_evals", "base_evals_cold"):
        if not np.isclose(getattr(stated, name), getattr(measured, name), tolerance / 2, 0):
            yield f"{name} is {getattr(measured, name):.4g}, not {getattr(stated, name):.4g}"
    batch, single = min(stated.query_us, stated.query_cold_us), min(stated.query_single_us, stated.query_single_cold_us)
    if not (_FASTER * batch >= measured.query_us and _FASTER * single >= measured.query_single_us):
        yield f"its queries are said to be more than {_FASTER} times as fast as they are here"


def other_statistics(stated: str, measured: str, *, exact: bool) -> Iterator[str]:
    """A defense that fills its cells as it is asked has other figures after other queries."""
    one, other = (Spec.parse(f"_:{text}").params for text in (stated, measured))
    drift = 0 if exact else _DRIFT
    if one.keys() != other.keys() or not all(
        np.isclose(float(one[name]), float(other[name]), drift, drift, equal_nan=True) for name in one
    ):
        yield f"the defense's statistics are {measured!r}, not {stated!r}"
