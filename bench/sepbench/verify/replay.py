"""Checks that a record's adversary did what its name says: it is let loose again on some of the survivors.

A witness speaks for itself, but one that was withheld does not, and neither does a flag that was taken off.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from sepbench.contracts.adversary import Cascade
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.task import Split
from sepbench.plugins.specs import Bound
from sepbench.results import flags
from sepbench.results.record import Record, Score
from sepbench.results.rows import broken_at, broken_in, certified_at, proof_of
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
    record: Record, score: Score, contestant: Contestant, attacks: Sequence[Bound], points: Split, *, same: bool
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
    levels = range(len(score.levels))
    broken = np.stack([broken_at(record, level) for level in levels])
    proved = np.stack([np.zeros_like(broken[0]) if (c := certified_at(record, i)) is None else c for i in levels])
    doubtful = np.flatnonzero((~broken & (claimed | ~proved)).any(0))
    order = torch.randperm(len(doubtful), generator=generator_for("survivors")).numpy()
    rows = np.sort(doubtful[order[: max(1, affordable(SURVIVORS, contestant.setting))]])
    if not len(rows):
        return
    found = face(replace(contestant, ambush=None), attacks, (), points[torch.from_numpy(rows).to(points.x.device)])
    again = _broken(found, score, contestant)
    if score.alpha == 0 and (again & proved[:, rows]).any():
        yield f"its certificate is false: an attack breaks point {rows[(again & proved[:, rows]).any(0)][0]}"
    elif same and ((again & ~broken[:, rows]).any() or _new_doubts(found, score, broken | proved)):
        # A few points in other company prove nothing. The whole job is what the run did.
        found = face(contestant, attacks, (), points)
        more = int((_broken(found, score, contestant).sum(1) - broken.sum(1)).max())
        if more > 1 + _LUCK * len(points):
            yield f"the adversary that it names breaks {more} more points than it records"
        yield from (f"it lacks the flag {flag}" for flag in _new_doubts(found, score, broken | proved))


def _broken(found: Findings, score: Score, contestant: Contestant) -> np.typing.NDArray[np.bool_]:
    """(levels, n). A random defense has no broken points, and its mean errors are checked by themselves."""
    arrays = {name: array.cpu().numpy() for name, array in found.arrays.items()}
    how = {"sampled": contestant.judge.sampled, "oblivious": contestant.setting.threat.oblivious}
    return np.stack([broken_in(arrays, level, **how) & (not score.draws) for level in range(len(score.levels))])


def _new_doubts(found: Findings, score: Score, decided: np.typing.NDArray[np.bool_]) -> list[str]:
    """Flags that the record should have. A row that proofs have reached is not held to those about its attacks."""
    doubts = flags.AGAINST_PROOF | (flags.ABOUT_THE_ATTACK if score.alpha is None and not decided.all() else set())
    return sorted(doubts & found.flags - {*score.flags, "witness-lost"})
