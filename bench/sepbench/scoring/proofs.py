"""Has a row's certificates written out as proofs, and replays each before it counts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sepbench.contracts.errors import NotApplicable, PluginError
from sepbench.contracts.moves import Moves
from sepbench.contracts.proofs import Proofs, StoredModel, stored_network
from sepbench.contracts.stage import Provable, Query
from sepbench.contracts.task import Split
from sepbench.host import progress
from sepbench.host.quiet import checkpoint
from sepbench.plugins.specs import Bound
from sepbench.results.archive import Arrays
from sepbench.results.header import Score, shortened
from sepbench.results.proofs import CLAIMS, as_arrays, name_of, top_levels
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.provers import Provers
from sepbench_checker.files import NotReplayable, Rejected, Unreadable, unpacked
from sepbench_checker.replay import Model, claim_at
from sepbench_verifiers.proofs.files import packed

PATIENCE = 16
"""Times a stage's budget. Its point is known to be safe, but perhaps by a method that writes no proof."""
AT_ONCE = 64
FAULTS = (NotReplayable, Rejected, Unreadable)


@dataclass(frozen=True)
class Writer:
    write: Callable[[Query], Proofs]
    budget: float
    ours: bool


@dataclass(eq=False)
class Claims:
    """That each point is safe within its `aims` (n,): the largest ε at which it is certified, and its rounding."""

    contestant: Contestant
    points: Split
    aims: Tensor
    writers: list[Writer]
    reasons: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, contestant: Contestant, verifiers: Sequence[Bound], points: Split, arrays: Arrays) -> "Claims":
        setting, classifier = contestant.setting, contestant.classifier
        eps = torch.from_numpy(top_levels(arrays, setting.threat.eps)).to(points.x.device)
        aims = eps + Moves.of(points, setting.threat, setting.box).slack(eps) * (1 + 1e-5)
        writers = [Writer(classifier.proofs, 0, contestant.trusted)] if isinstance(classifier, Provable) else []
        target = contestant.target(points)
        for entrant in Provers.of(contestant, verifiers, 0, counts=False).verifiers:
            if write := entrant.method.proofs:
                writers.append(Writer(partial(write, target), PATIENCE * entrant.method.budget, not entrant.claimed))
        return cls(contestant, points, aims, sorted(writers, key=lambda writer: not writer.ours))

    @property
    def table(self) -> dict[str, Any]:
        """As the checker's `claim_at` reads it."""
        setting = self.contestant.setting
        moves, rules = Moves.of(self.points, setting.threat, setting.box), setting.threat.rules
        (least, most), whole = moves.limits, None
        if rules.integers:
            regions = moves.regions(self.aims)
            least, most, whole = regions.x + regions.low, regions.x + regions.high, regions.whole
        table = {"x": self.points.x, "label": self.points.y, "eps": self.aims, "norm": setting.threat.norm.name}
        for name, each in {"least": least, "most": most, "unit": moves.unit, "whole": whole}.items():
            if each is not None:
                rows = each.expand(moves.x.shape)
                table[name] = rows[:1] if (rows == rows[0]).all() else rows
        plain = {name: each.numpy(force=True) if isinstance(each, Tensor) else each for name, each in table.items()}
        return plain | {"target": rules.target}

    @property
    def wanted(self) -> Tensor:
        """(n,). No answer is both the target and wrong, so a point of the target class needs no proof."""
        target = self.contestant.setting.threat.rules.target
        return (self.aims > 0) & (self.points.y != (-1 if target is None else target))

    def model(self) -> StoredModel | None:
        """Only sepbench's own code may say what the model is: a proof about a stranger's copy shows nothing."""
        model, first = self.contestant.model, self.wanted.nonzero()[:1, 0]
        if model and isinstance(model.source, nn.Module):
            try:
                return stored_network(model, self.points.x)
            except NotApplicable as reason:
                self.reasons.append(str(reason))
                return None
        found = (self.written(writer, first) for writer in self.writers if writer.ours and len(first))
        return next((each.model for each in found if each), None)

    def written(self, writer: Writer, rows: Tensor) -> Proofs | None:
        setting, points, aims = self.contestant.setting, self.points[rows], self.aims[rows]
        known = (torch.zeros_like(aims), torch.full_like(aims, torch.inf), (float(aims.max()),), writer.budget, aims)
        threat = {"rules": setting.threat.rules, "bounds": points.bounds}
        try:
            found = writer.write(Query(points.x, points.y, setting.threat.norm, setting.box, *known, **threat))  # type: ignore[arg-type]
        except NotApplicable as reason:
            self.reasons.append(str(reason))
            return None
        if not isinstance(found, Proofs) or len(found.files) != len(rows):
            raise PluginError(f"proofs must be a sepbench.Proofs with a file or None for each of {len(rows)} points.")
        return found


def with_proofs(
    score: Score, arrays: Arrays, contestant: Contestant, verifiers: Sequence[Bound], points: Split
) -> tuple[Score, Arrays]:
    """With the array `replayed` and the proofs' files. A claimed certificate that replays in full counts as proved."""
    if "certified" not in arrays:
        return score, arrays
    claims, files = Claims.of(contestant, verifiers, points, arrays), {}
    replayed, name = np.zeros(len(points), bool), ""
    if not score.alpha and (stored := claims.model()):
        table, replayed = claims.table, ((claims.aims > 0) & ~claims.wanted).cpu().numpy()
        for point, proof in _replayed(claims, stored, table):
            files[f"{point}.proof"], replayed[point] = proof, True
        files |= {f"model.{stored.kind}": stored.data, CLAIMS: packed(table)}
        name = name_of(unpacked(stored.data), unpacked(files[CLAIMS]))
    missing, arrays = (claims.aims > 0).cpu().numpy() & ~replayed, arrays | {"replayed": replayed}
    reason = (claims.reasons or ["its method writes no proof"])[-1] if missing.any() else ""
    if proved := score.claimed and bool(name) and not missing.any():
        # What the proofs do not cover would still be the plugin's word.
        radius = top_levels(arrays, contestant.setting.threat.eps)
        arrays |= {"radius": radius, "prover": np.where(radius > 0, arrays["prover"], -1)}
    update = {"proofs": name, "unreplayed": shortened(reason), "claimed": score.claimed and not proved}
    return score.model_copy(update=update), arrays | as_arrays(name, files)


def _replayed(claims: Claims, stored: StoredModel, table: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
    try:
        model, left = Model(stored.kind, stored.data), claims.wanted
    except FAULTS as fault:
        claims.reasons.append(str(fault))
        return
    total = int(left.sum())
    for writer in claims.writers:
        for rows in filter(len, left.nonzero()[:, 0].split(AT_ONCE)):
            progress.report("proofs", total - int(left.sum()), total)
            if not (found := claims.written(writer, rows)):
                break
            for point, proof in zip(rows.tolist(), found.files, strict=True):
                checkpoint()
                try:
                    if proof is None:
                        raise NotReplayable("no method that writes proofs reached its radius")
                    model.replay(proof, claim_at(table, point))
                except FAULTS as fault:
                    claims.reasons.append(f"point {point}: {fault}")
                else:
                    left[point] = False
                    yield point, proof
