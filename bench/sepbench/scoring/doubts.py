"""Signs that the attacks were misled, after Athalye et al. 2018 and Carlini et al. 2019."""

import math
from collections.abc import Iterator, Sequence

import torch

from sepbench.contracts.errors import BudgetExceeded, NotApplicable
from sepbench.contracts.geometry import distance, shrink
from sepbench.contracts.protocols import Logits
from sepbench.contracts.stage import Query
from sepbench.contracts.target import Target
from sepbench.contracts.task import Split
from sepbench.scoring.candidates import shaped
from sepbench.scoring.ledger import Ledger
from sepbench.scoring.stages import Entrant, call


def attack_flags(attacks: Sequence[Entrant], ledger: Ledger, target: Target, probes: int) -> Iterator[str]:
    """Doubts about the `attacks` that ran, tested on as many correctly classified points as `probes`."""
    sample = ledger.points[ledger.correct.nonzero()[:probes, 0]]
    if not len(sample):
        return
    yield from reach_flags(attacks, target, sample, proved=bool(ledger.proofs.radius.any()))
    if _black_box_wins(attacks, ledger):
        yield "black-box-beats-white-box"
    # Where features are fixed or the threat has rules, there may be no error at any distance.
    free = ledger.threat.rules.plain and (ledger.box is None or not ledger.box.fixed)
    if free and probes > 1 and _unbounded_attack_fails(attacks, ledger, target, sample[: probes // 2]):
        yield "unbounded-attack-fails"


def reach_flags(attacks: Sequence[Entrant], target: Target, sample: Split, *, proved: bool) -> Iterator[str]:
    """Flags for a row whose `attacks` had no useful gradient of the defense itself, unless something is `proved`."""
    own = target.recovered or target.logits
    scores = own or target.transfer
    flat = scores is not None and _has_zero_gradients(scores, sample)
    if flat:
        yield "zero-gradients"
    followed = own is not None and not flat and any(attack.method.access == "gradient" for attack in attacks)
    if not (followed or proved):
        yield "no-gradient-or-proof"


def _has_zero_gradients(logits: Logits, sample: Split) -> bool:
    """Judged by the best rival's lead, which keeps its gradient however large the scores are."""
    with torch.enable_grad():
        x = sample.x.clone().requires_grad_()
        lead = logits(x.clone()).float().topk(2).values.diff().sum()
        try:
            (gradient,) = torch.autograd.grad(lead, x)
        except RuntimeError:  # Torch has no gradient to give.
            return True
    return float((gradient.nan_to_num() == 0).all(1).float().mean()) > 0.5


def _black_box_wins(attacks: Sequence[Entrant], ledger: Ledger) -> bool:
    black, white = (
        [torch.cat(attack.alone) for attack in attacks if (attack.method.access == "black-box") == blind]
        for blind in (True, False)
    )
    if not (black and white):
        return False
    by_black, by_white = ((torch.stack(gaps).amin(0)[:, None] <= ledger.grid).sum(0) for gaps in (black, white))
    return int((by_black - by_white).max()) >= max(2, 0.05 * len(black[0]))


def _unbounded_attack_fails(attacks: Sequence[Entrant], ledger: Ledger, target: Target, sample: Split) -> bool:
    """Give the first fixed-budget gradient attack an ε that reaches every test point."""
    method = next((a.method for a in attacks if a.method.access == "gradient" and not a.method.minimal), None)
    if method is None:
        return False
    norm, x = ledger.threat.norm, ledger.points.x
    eps = max(2 * float(distance(x, x[0], norm).max()), ledger.threat.reach)
    lower = ledger.grid.new_zeros(len(sample))
    query = Query(sample.x.clone(), sample.y.clone(), norm, ledger.box, lower, lower + math.inf, (eps,), method.budget)
    try:
        proposed = call(method, target, query).candidates
    except (NotApplicable, BudgetExceeded):
        return False
    candidates = shaped(sample.x if proposed is None else proposed, sample.x, method.name)
    candidates = shrink(sample.x, candidates.where(candidates.isfinite(), sample.x), eps, norm, ledger.box)
    return float(target.fooled(candidates, sample.y).any(0).float().mean()) < 0.85
