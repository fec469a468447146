"""Proves a record's certificates again."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from sepbench import __version__
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.geometry import MAX_SLACK, widened
from sepbench.contracts.target import Target
from sepbench.contracts.task import Split
from sepbench.plugins.specs import Bound
from sepbench.results.header import Score
from sepbench.results.migration import rules_of
from sepbench.results.record import Record
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.floor import Conflicts
from sepbench.scoring.ledger import Ledger
from sepbench.scoring.stages import call, queries
from sepbench.scoring.strong import Provers
from sepbench.scoring.work import chunks
from sepbench.verify.arrays import name_points

_PATIENCE = 4
"""How many times its budget a proof gets at the second try, since its search may go another way on another machine."""
_MOST_RETRIES = 32


def unproven(
    record: Record,
    score: Score,
    contestant: Contestant,
    verifiers: Sequence[Bound],
    points: Split,
    found: list[Conflicts],
) -> Iterator[str]:
    """Raises `FalseCertificate` and `Stateful`, as a run would."""
    if "certified" not in record.arrays:
        return
    setting, device = contestant.setting, points.x.device
    clean, radius, stated = (torch.tensor(record.arrays[name]).to(device) for name in ("clean", "radius", "certified"))
    upper = torch.tensor(record.arrays["upper"]).to(device)
    provers = Provers.of(
        contestant, verifiers, len(score.steps), counts=False, fresh_noise=rules_of(record.header).fresh_noise
    )
    alphas, offered, proved, short = [], [], [], []
    for rows in chunks(len(points), setting.dimension):
        ledger = Ledger(contestant.judge, points[rows], setting.threat, setting.box, rows.start, clean[rows])
        target = contestant.target(Split(ledger.points.x.clone(), ledger.points.y.clone()))
        provers.cheap(contestant, ledger, target)
        offered.append((ledger.proofs.lower.clone(), ledger.proofs.certified))
        _insist(provers, contestant, ledger, target, radius[rows], stated[:, rows], upper[rows])
        proved.append(ledger.proofs.certified)
        short.append(_short(ledger, radius[rows], stated[:, rows]))
        alphas.append(ledger.proofs.alpha)
    alpha = max((each for each in alphas if each is not None), default=None)
    if (alpha is None and (radius.any() or not contestant.model)) or (alpha or 0) > (score.alpha or 0):
        yield "the defense gives no such certificate"
        return
    if rules_of(record.header).described and not score.claimed and any(p.claimed and p.answered for p in provers.all):
        yield "its certificate is only claimed, and it does not say so"
    names = [[step.name for step in steps] for steps in (score.provers, (each.method for each in provers.all))]
    if record.header.origin.version == __version__ and names[0] != names[1]:
        yield "it names other proofs than it was made with"
    if not (alpha and torch.cat(short).any()) or _is_steady(provers, contestant, points, clean, offered[0][0]):
        yield from name_points(torch.cat(short), "a certificate cannot be proven again")
    else:
        # A certificate from fresh samples does not come out the same twice, but errs both ways alike.
        again = torch.cat(proved, 1)
        lost, gained = (stated & ~again).sum(1), (again & ~stated).sum(1)
        if (lost - gained > 4 * (lost + gained).sqrt()).any():
            yield "far fewer points are certified when the certificate is made again"
        return
    lower, certified = torch.cat([each for each, _ in offered]), torch.cat([each for _, each in offered], 1)
    in_conflict = any(len(at.among(level.cpu().numpy())) for at, level in zip(found, certified, strict=True))
    if (
        in_conflict or ((lower > 0) & (upper <= lower) & upper.isfinite()).any()
    ) and "certificate-broken" not in score.flags:
        yield "its certificate is refuted at some point, and it lacks the flag certificate-broken"


def _is_steady(provers: Provers, contestant: Contestant, points: Split, clean: Tensor, lower: Tensor) -> bool:
    """Whether the cheap proofs give the first points the radii `lower` a second time."""
    first, setting = points[: len(lower)], contestant.setting
    ledger = Ledger(contestant.judge, first, setting.threat, setting.box, 0, clean[: len(lower)])
    provers.cheap(contestant, ledger, contestant.target(Split(first.x.clone(), first.y.clone())))
    return torch.equal(ledger.proofs.lower, lower)


def _short(ledger: Ledger, radius: Tensor, stated: Tensor) -> Tensor:
    """(n,) the points whose recorded certificate goes beyond what has been proved again."""
    missing = (stated & ~ledger.proofs.certified & (ledger.grid > 0)[:, None]).any(0)
    return missing | (ledger.proofs.lower < radius * (1 - 4 * MAX_SLACK))


def _insist(
    provers: Provers,
    contestant: Contestant,
    ledger: Ledger,
    target: Target,
    radius: Tensor,
    stated: Tensor,
    upper: Tensor,
) -> None:
    """Run the dear proofs on what the record states and no more, then ask for each missing radius by itself."""
    above = torch.cat([ledger.grid, ledger.grid.new_tensor([math.inf])])[stated.sum(0)]
    ledger.nearest = upper.minimum(above).where(_short(ledger, radius, stated), 0.0)
    ledger.nearest = ledger.nearest.maximum(torch.nextafter(ledger.proofs.lower, above))
    provers.dear(contestant, ledger, target)
    grid = (0.0, *widened(ledger.threat).eps)
    for row in _short(ledger, radius, stated).nonzero()[:_MOST_RETRIES, 0].tolist():
        among = torch.arange(len(radius), device=radius.device) == row
        goal = max(float(radius[row]), grid[int(stated[:, row].sum())])
        for entrant in provers.verifiers:
            method = replace(entrant.method, budget=_PATIENCE * entrant.method.budget)
            ((rows, query),) = queries(method, ledger, among, ledger.proofs.radius, upper + math.inf, (goal,))
            with suppress(NotApplicable):
                if math.isfinite(goal) and (evidence := call(method, target, query)).radius is not None:
                    ledger.proofs.accept(entrant.author, entrant.source.number, rows, evidence)
            if not _short(ledger, radius, stated)[row]:
                break
        else:
            return
