"""Signs that a row should not be trusted, after Athalye et al. 2018 and Carlini et al. 2019."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sepbench.contracts.adversary import Target, ask
from sepbench.contracts.errors import BudgetExceeded, NotApplicable
from sepbench.contracts.geometry import distance, shrink
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.task import Split
from sepbench.scoring.cascade import Campaign, propose
from sepbench.scoring.ledger import Ledger, shaped

_PROBES = 32


def probes(classifier: Classifier, x: Tensor, classes: int) -> Tensor:
    """Some of `x`, and points between them near a change of label, where an unsteady answer shows most."""
    low, high = x[:_PROBES], x[:_PROBES].roll(1, 0)
    label = ask(classifier, low, classes)
    for _ in range(6):
        middle = (low + high) / 2
        same = (ask(classifier, middle, classes) == label)[:, None]
        low, high = middle.where(same, low), high.where(same, middle)
    return torch.cat([low, high, x[:_PROBES]])


def is_repeatable(classifier: Classifier, x: Tensor, classes: int) -> bool:
    first = ask(classifier, x, classes)
    return all(torch.equal(first, ask(classifier, x, classes)) for _ in range(2))


def depends_on_batch(classifier: Classifier, x: Tensor, classes: int) -> bool:
    """Whether answers change in batches of one label, in reverse order, or one at a time."""
    whole = ask(classifier, x, classes)
    groups = [*whole.argsort(stable=True).flip(0).chunk(4), *torch.arange(0, len(x), 8, device=x.device).split(1)]
    return any(not torch.equal(ask(classifier, x[rows], classes), whole[rows]) for rows in groups)


def attack_flags(campaign: Campaign, ledger: Ledger, target: Target) -> Iterator[str]:
    """Doubts about the attack's strength."""
    sample = ledger.points[ledger.correct][:_PROBES]
    if not len(sample):
        return
    if _has_zero_gradients(target, sample):
        yield "zero-gradients"
    if _black_box_wins(campaign, ledger.never):
        yield "black-box-beats-white-box"
    if _unbounded_attack_fails(campaign, ledger, target, sample[: _PROBES // 2]):
        yield "unbounded-attack-fails"


def _has_zero_gradients(target: Target, sample: Split) -> bool:
    logits = target.logits or target.transfer
    if logits is None:
        return False
    with torch.enable_grad():
        x = sample.x.clone().requires_grad_()
        loss = torch.nn.functional.cross_entropy(logits(x).float(), sample.y, reduction="sum")
        gradient = torch.autograd.grad(loss, x, allow_unused=True)[0] if loss.requires_grad else None
    return gradient is None or float((gradient.nan_to_num() == 0).all(1).float().mean()) > 0.5


def _black_box_wins(campaign: Campaign, levels: int) -> bool:
    def broken(black_box: bool) -> Tensor | None:
        steps = [i for i, step in enumerate(campaign.ran) if step and (step.access == "black-box") == black_box]
        if not steps:
            return None
        return (campaign.alone[steps].amin(0).cpu()[:, None] <= torch.arange(levels)).sum(0)

    black, white = broken(True), broken(False)
    if black is None or white is None:
        return False
    return int((black - white).max()) >= max(2, 0.05 * campaign.alone.shape[1])


def _unbounded_attack_fails(campaign: Campaign, ledger: Ledger, target: Target, sample: Split) -> bool:
    """Give the first fixed-budget gradient attack an ε that reaches every test point."""
    step = next((step for step in campaign.ran if step and step.access == "gradient" and not step.minimal), None)
    if step is None:
        return False
    norm, x = ledger.threat.norm, ledger.points.x
    eps = max(2 * float(distance(x, x[0], norm).max()), ledger.threat.reach)
    try:
        candidates = shaped(propose(step, target, sample.x, sample.y, eps), sample.x, step.name)
    except (NotApplicable, BudgetExceeded):
        return False
    candidates = shrink(sample.x, candidates.where(candidates.isfinite(), sample.x), eps, norm, ledger.box)
    return float(target.fooled(candidates, sample.y).any(0).float().mean()) < 0.85
