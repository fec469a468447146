"""Checks that a record's adversary did what its name says: it is let loose again.

A witness speaks for itself, but one that was withheld does not, and neither does a flag that was taken off. A row
whose rank rests on the attacks alone is run again whole. For any other, a few survivors show whether that is needed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from sepbench.contracts.adversary import Cascade
from sepbench.contracts.task import Split
from sepbench.plugins.specs import Bound
from sepbench.results import flags
from sepbench.results.archive import Arrays
from sepbench.results.header import Score
from sepbench.results.record import Record
from sepbench.results.rows import broken_in, proof_of
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.findings import Findings
from sepbench.scoring.harness import face
from sepbench.scoring.lineup import attack_methods, line_up
from sepbench.scoring.strong import AMBUSH
from sepbench.scoring.work import affordable

SURVIVORS = 16
_LUCK = 0.02
"""The share of points by which an attack may do better on another processor."""


def unearned(
    record: Record,
    score: Score,
    contestant: Contestant,
    attacks: Sequence[Bound],
    verifiers: Sequence[Bound],
    points: Split,
    *,
    same: bool,
) -> Iterator[str]:
    """Unless today's adversary is the `same` as the record's, it is held only against a claimed certificate."""
    adversary = line_up(attacks, contestant.setting, len(points), contestant.seed)
    if same and isinstance(adversary, Cascade):
        planned = [(method.name, method.budget) for method in attack_methods(adversary)]
        if planned != [(step.name, step.budget) for step in score.steps if step.name != AMBUSH]:
            yield "its attacks and their budgets are not those of the adversary that it names"
    claimed = bool(proof_of(record, score)["claimed"])
    if not (same or claimed) or flags.AGAINST_PROOF.intersection(score.flags):
        return
    stated = _Outcome.of(record.arrays, score.flags, score, contestant)
    bare = score.alpha is None and isinstance(adversary, Cascade) and stated.flags <= flags.HARMLESS
    if not (same and (claimed or bare)):
        doubtful = np.flatnonzero((~stated.broken & (claimed | ~stated.proved)).any(0))
        # Unseeded, so that a forger cannot know which points will be looked at.
        order = np.random.default_rng().permutation(doubtful)
        rows = np.sort(order[: max(1, affordable(SURVIVORS, contestant.setting))])
        if not len(rows):
            return
        some = points[torch.from_numpy(rows).to(points.x.device)]
        again = _again(face(replace(contestant, ambush=None), attacks, (), some), score, contestant)
        if score.alpha == 0 and (refuted := again.broken & stated.proved[:, rows]).any():
            yield f"its certificate is false: an attack breaks point {rows[refuted.any(0)][0]}"
            return
        again.hidden[:] &= ~stated.proved[:, rows]
        doubts = stated.lacks(again) - ({"no-gradient-or-proof"} if score.alpha is not None else set())
        if not (same and (doubts or (again.broken & ~stated.broken[:, rows]).any())):
            return
    # A few points in other company prove nothing. The whole job is what the run did.
    again = _again(face(contestant, attacks, verifiers, points), score, contestant)
    if (more := int((again.broken.sum(1) - stated.broken.sum(1)).max())) > 1 + _LUCK * len(points):
        yield f"the adversary that it names breaks {more} more points than it records"
    if claimed and contestant.judge.repeatable and (stated.proved & again.abstained).any():
        yield "its certificate stands where the defense abstains"
    yield from (f"it lacks the flag {flag}" for flag in sorted(stated.lacks(again)))


@dataclass(frozen=True)
class _Outcome:
    """Which points are so at each ε, as (levels, n)."""

    broken: NDArray[np.bool_]
    proved: NDArray[np.bool_]
    abstained: NDArray[np.bool_]
    hidden: NDArray[np.bool_]
    flags: frozenset[str]

    @classmethod
    def of(cls, arrays: Arrays, raised: Iterable[str], score: Score, contestant: Contestant) -> "_Outcome":
        threat = contestant.setting.threat
        how = {"oblivious": threat.oblivious}
        broken = np.stack([broken_in(arrays, level, **how) for level in range(len(threat.eps))])
        proved = arrays.get("certified", np.zeros_like(broken))
        abstained = arrays.get("abstention", np.full(broken.shape[1], np.inf)) <= np.array(threat.eps)[:, None]
        # Fresh noise abstains elsewhere each time.
        hidden = abstained & ~broken & ~proved & contestant.judge.repeatable
        return cls(broken, proved, abstained, hidden, frozenset(raised))

    def lacks(self, other: "_Outcome") -> set[str]:
        """The flags of `other` that would cost this one a rank."""
        lacking = {*other.flags} - self.flags - {"witness-lost"}
        if (other.hidden.any(1) & ~self.hidden.any(1)).any():
            lacking.add("abstention-hides-errors")
        return lacking - flags.ABOUT_THE_ATTACK if (self.broken | self.proved).all() else lacking


def _again(found: Findings, score: Score, contestant: Contestant) -> _Outcome:
    arrays = {name: array.cpu().numpy() for name, array in found.arrays.items()}
    return _Outcome.of(arrays, found.flags, score, contestant)
