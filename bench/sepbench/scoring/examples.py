"""Makes of an adversary's witnesses the examples that a caller can use: as deep as ε allows, and one for each row."""

from dataclasses import replace

import torch
from torch import Tensor

from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import ABSTAIN, Differentiable
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.task import Split
from sepbench.scoring.ascent import highest_loss
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.findings import Findings
from sepbench.scoring.work import chunks

_STEPS = 30


def for_target(contestant: Contestant, points: Split) -> Split:
    """The points to attack. With a target, one that gets a third label is not broken yet, so it takes that label."""
    target = contestant.judge.target
    if target is None:
        return points
    clean = contestant.judge.labels(points.x)
    return replace(points, y=points.y.where((points.y == target) | (clean == target) | (clean == ABSTAIN), clean))


def examples(contestant: Contestant, points: Split, findings: Findings, *, climb: bool) -> tuple[Tensor, Tensor]:
    """(n, d) inputs within the threat's one ε, and (n,) whether each is an error. If `climb`, loss is added too."""
    arrays, judge = findings.arrays, contestant.judge
    within = arrays["witness_level"] == 0
    moved = points.x.index_copy(0, arrays["witness_point"][within], arrays["witness"].to(points.x.device)[within])
    found = arrays["upper"] <= contestant.setting.threat.reach
    if judge.target is not None:
        found &= (arrays["upper"] > 0) | ((arrays["clean"] == judge.target) & (points.y != judge.target))
    if not judge.random:
        with global_seed(seed_of("examples", contestant.seed)):
            for rows in chunks(len(points), points.x.shape[1]):
                moved[rows], found[rows] = _deepened(contestant, points[rows], moved[rows], found[rows], climb)
    return moved, found


def _deepened(who: Contestant, points: Split, moved: Tensor, found: Tensor, climb: bool) -> tuple[Tensor, Tensor]:
    """A witness lies on the very boundary, where another batch or another model would answer otherwise."""
    threat, x = who.setting.threat, points.x
    moves = Moves.of(points, threat, who.setting.box)
    real = ~threat.rules.mask("whole", x) & (moves.limits[0] < moves.limits[1])
    # The caller measures from their own value, which float32 may have moved, and in their own precision.
    room = (threat.reach * (1 - 1e-6) - torch.finfo(x.dtype).eps * moves.length(x.double() * real)).clamp(min=0)

    def take(candidates: Tensor, *, regardless: bool = False) -> None:
        nonlocal moved, found
        candidates = moves.shrink(candidates, room).where(real, candidates)
        valid = moves.distance(candidates) <= threat.reach
        wrong = valid & who.judge.wrong(candidates, points.y, x)
        moved, found = candidates.where((wrong | (valid & ~found & regardless))[:, None], moved), found | wrong

    take(moved)
    delta = moved.double() - x.double()
    take(moves.shrink(x + delta * (threat.reach / moves.length(delta)).nan_to_num(0, 0)[:, None], threat.reach))
    scores = who.classifier.logits if isinstance(who.classifier, Differentiable) else who.setting.base.scores
    if climb and scores is not None:
        take(highest_loss(scores, moves, points.y, moved, threat.reach, _STEPS, who.judge.target), regardless=True)
    return moved, found
