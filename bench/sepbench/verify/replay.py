"""Replays a record's proofs: from its folder alone, or against the model and the points as they are built again."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sepbench.contracts.task import Split, digest_of
from sepbench.plugins.specs import Bound
from sepbench.results.header import Score
from sepbench.results.proofs import CLAIMS, ProofFolder, name_of, top_levels
from sepbench.results.record import Record
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.proofs import FAULTS, Claims
from sepbench_checker.files import Rejected, document, read_file
from sepbench_checker.replay import Model, claim_at


def from_folder(run: Path, record: Record, score: Score) -> Iterator[str]:
    """What is wrong with the proofs, or with the claims as the record's own."""
    header, folder = record.header, ProofFolder.of(run, score.proofs)
    try:
        model, table = _opened(folder, score)
        job, points = header.job, (torch.tensor(table[name]) for name in ("x", "label"))
        if not header.about or digest_of(*points) != header.about.points_digest or table["norm"] != job.identity.norm:
            raise Rejected("its claims are about other points, or in another norm")
        if not (table["eps"] >= top_levels(record.arrays, job.eps)).all():
            raise Rejected("its claims fall short of the ε at which the record certifies a point")
        if not job.identity.threat and ({"unit", "whole"} & table.keys() or table["target"] is not None):
            raise Rejected("its claims are under another threat model")
    except FAULTS as fault:
        yield f"{folder.path}: {fault}"
    else:
        yield from _replayed(folder, record, model, table)


def against_the_model(
    run: Path, record: Record, score: Score, contestant: Contestant, verifiers: Sequence[Bound], points: Split
) -> Iterator[str]:
    """Neither the stored model nor the stored claims are taken on trust."""
    claims, folder = Claims.of(contestant, verifiers, points, record.arrays), ProofFolder.of(run, score.proofs)
    if not (record.arrays["replayed"] & claims.wanted.cpu().numpy()).any():
        return
    try:
        named, stored = _opened(folder, score)[0].digest, claims.model()
        if stored is None:
            raise Rejected("the defense gives no model that proofs could be about")
        model = Model(stored.kind, stored.data)
    except FAULTS as fault:
        yield f"{folder.path}: {fault}"
    else:
        model.digest = named  # Another version of torch writes the same network in other bytes.
        yield from _replayed(folder, record, model, claims.table)


def _opened(folder: ProofFolder, score: Score) -> tuple[Model, dict[str, Any]]:
    path = next(folder.models(), folder.path / "model")
    model, claims = read_file(path), read_file(folder.path / CLAIMS)
    if name_of(model, claims) != score.proofs:
        raise Rejected("its model or its claims are not those that the record names")
    return Model(path.suffix[1:], model), document(claims)


def _replayed(folder: ProofFolder, record: Record, model: Model, table: dict[str, Any]) -> Iterator[str]:
    needed = record.arrays["replayed"] & (table["label"] != table["target"])
    for point in np.flatnonzero(needed).tolist():
        try:
            model.replay(read_file(folder.proof(point)), claim_at(table, point))
        except FAULTS as fault:
            yield f"{folder.proof(point)} does not hold: {fault}"
