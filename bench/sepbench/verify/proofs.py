"""Proves a record's certificates again."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.contracts.geometry import MAX_SLACK, widened
from sepbench.contracts.task import Split
from sepbench.plugins.specs import Bound
from sepbench.results.header import Score
from sepbench.results.migration import rules_of
from sepbench.results.proofs import top_levels
from sepbench.results.record import Record
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.findings import Findings
from sepbench.scoring.floor import Conflicts
from sepbench.scoring.history import adopt_radii
from sepbench.scoring.ledger import Ledger
from sepbench.scoring.provers import Provers
from sepbench.scoring.stages import Chunk, prove_at
from sepbench.scoring.work import chunks
from sepbench.verify.arrays import name_points

_PATIENCE = (4, 16)
"""How many times its budget a proof gets at its later tries, since a search may go another way this time."""
_AT_ONCE = 32
_DRAWS = 32
"""How often a certificate from unseeded noise is drawn again, at the points where it comes out smaller."""


def unproven(
    record: Record, score: Score, contestant: Contestant, verifiers: Sequence[Bound], points: Split, again: Findings
) -> Iterator[str]:
    """Starts from stored proofs and the second run's quick bounds. Raises `FalseCertificate` and `Stateful`."""
    clean, radius, stated = (_tensor(record, name, points) for name in ("clean", "radius", "certified"))
    provers, first = Provers.of(contestant, verifiers, len(again.steps), counts=False), len(again.steps)
    bounded = again.arrays.get("radius", torch.zeros_like(radius))
    replayed = torch.tensor(_replayed(record), device=radius.device)
    quick = 0.0 if again.alpha is None and replayed.any() else again.alpha
    alphas, lower, short, bounded = [quick], [], [], bounded.maximum(replayed)
    for rows in chunks(len(points), contestant.setting.dimension):
        chunk = _chunk(contestant, points[rows], clean[rows], rows.start)
        if quick is not None:
            # One stage stands for them all, since only the radii matter here.
            everywhere = torch.full_like(clean[rows], first)
            adopt_radii(chunk.ledger, bounded[rows], everywhere, {first: (provers.all[0], quick)})
        if provers.verifiers:
            _insist(provers, chunk, radius[rows], stated[:, rows])
        short.append(_short(chunk.ledger, radius[rows], stated[:, rows]))
        lower.append(chunk.ledger.proofs.lower)
        alphas.append(chunk.ledger.proofs.alpha)
    alpha = max((each for each in alphas if each is not None), default=None)
    if (alpha is None and (radius.any() or not contestant.model)) or (alpha or 0) > (score.alpha or 0):
        yield "the defense gives no such certificate"
        return
    claimed = again.claimed or any(each.claimed and each.answered for each in provers.all)
    if rules_of(record.header).described and claimed and not (score.claimed or (radius <= replayed).all()):
        yield "its certificate is only claimed, and it does not say so"
    missing = torch.cat(short)
    if alpha and missing.any():
        missing = _beyond_chance(provers, points, clean, radius, torch.cat(lower), missing)
    yield from name_points(missing, "a certificate cannot be proven again")


def misattributed(record: Record, score: Score, again: Findings, *, exact: bool) -> Iterator[str]:
    """Of a record of this release: a radius that the quick bounds give is theirs, and any other is a search's."""
    if [step.name for step in score.provers] != [step.name for step in again.provers]:
        yield "it names other proofs than it was made with"
    elif exact and "radius" in again.arrays:
        stated, found = record.arrays, again.numpy()
        same = stated["radius"] == found["radius"]
        wrong = (stated["radius"] > _replayed(record)) & (same != (stated["prover"] == found["prover"]))
        yield from name_points(wrong, "a certificate is credited to another proof")


def in_conflict(score: Score, again: Findings, found: Sequence[Conflicts]) -> Iterator[str]:
    if "certified" in again.arrays and "certificate-broken" not in score.flags:
        levels = again.arrays["certified"].cpu().numpy()
        if any(len(at.among(level)) for at, level in zip(found, levels, strict=True)):
            yield "its certificate covers two points that conflict, and it lacks the flag certificate-broken"


def _replayed(record: Record) -> NDArray[np.float64]:
    """(n,) the radius that a stored proof covers, which `replay.against_the_model` has checked."""
    return np.where(record.arrays.get("replayed", False), top_levels(record.arrays, record.header.job.eps), 0.0)


def _tensor(record: Record, name: str, points: Split) -> Tensor:
    return torch.tensor(record.arrays[name], device=points.x.device)


def _chunk(contestant: Contestant, points: Split, clean: Tensor, first: int = 0) -> Chunk[Ledger]:
    setting = contestant.setting
    ledger = Ledger(contestant.judge, points, setting.threat, setting.box, first, clean)
    return Chunk(ledger, contestant.target(points), contestant.seed)


def _short(ledger: Ledger, radius: Tensor, stated: Tensor) -> Tensor:
    """(n,) the points whose recorded certificate goes beyond what has been proved again."""
    missing = (stated & ~ledger.proofs.certified & (ledger.grid > 0)[:, None]).any(0)
    return missing | (ledger.proofs.lower < radius * (1 - 4 * MAX_SLACK))


def _insist(provers: Provers, chunk: Chunk[Ledger], radius: Tensor, stated: Tensor) -> None:
    """Ask for each missing radius and no more. Later tries go a few points at a time, and end where one fails."""
    ledger = chunk.ledger
    aims = radius.maximum(radius.new_tensor((0.0, *widened(ledger.threat).eps))[stated.sum(0)]).nan_to_num(posinf=0)

    def ask(rows: Tensor, patience: float) -> None:
        for entrant in provers.verifiers:
            wanted = torch.zeros_like(ledger.correct).index_fill(0, rows, True) & _short(ledger, radius, stated)
            prove_at(entrant, chunk, aims.where(wanted, 0.0), patience)

    ask(_short(ledger, radius, stated).nonzero()[:, 0], 1)
    for rows in _short(ledger, radius, stated).nonzero()[:, 0].split(_AT_ONCE):
        for patience in _PATIENCE:
            ask(rows, patience)
        if _short(ledger, radius, stated)[rows].any():
            return


def _beyond_chance(
    provers: Provers, points: Split, clean: Tensor, radius: Tensor, lower: Tensor, short: Tensor
) -> Tensor:
    """(n,) the `short` points whose `radius` is no draw of the sampled certificate that has just given `lower`.

    An honest radius is seldom the largest of many draws, and then not by as much as they spread.
    """

    def draw(rows: Tensor) -> Tensor:
        parts = []
        for part in chunks(len(rows), points.x.shape[1]):
            chunk = _chunk(provers.contestant, points[rows[part]], clean[rows[part]])
            provers.bound(chunk)
            parts.append(chunk.ledger.proofs.lower)
        return torch.cat(parts)

    second = draw(torch.arange(len(points), device=short.device))
    if torch.equal(second[short], lower[short]):
        return short
    usual = 2 * (second - lower).abs()[second != lower].median()
    least, most = lower.minimum(second), lower.maximum(second)
    for _ in range(_DRAWS):
        if not len(rows := (short & (radius > most)).nonzero()[:, 0]):
            break
        drawn = draw(rows)
        least[rows], most[rows] = least[rows].minimum(drawn), most[rows].maximum(drawn)
    largest = short & (radius > most)
    expected = int((most > 0).sum()) / (_DRAWS + 3)
    if int(largest.sum()) > expected + 5 * expected**0.5 + 2:
        return largest
    return largest & (radius > most + (most - least).clamp(min=4 * usual))
