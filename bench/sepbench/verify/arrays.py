"""Checks that a record's arrays are what its header says, and agree with each other. Nothing is rebuilt."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.results.header import Score
from sepbench.results.migration import rules_of
from sepbench.results.record import Record
from sepbench.results.rows import broken_at
from sepbench.scoring.certificates import certified
from sepbench.scoring.chances import LEAST_DRAWS


def malformed(record: Record, score: Score) -> Iterator[str]:
    """Faults of type, shape or range. No other check means anything after one."""
    job, arrays = record.header.job, record.arrays
    n, m, levels = job.points, len(arrays.get("witness_point", ())), len(job.eps)
    oblivious = job.identity.oblivious
    rules, proved = rules_of(record.header), score.alpha is not None
    expected: dict[str, tuple[type, tuple[int, ...], bool]] = {
        **dict.fromkeys(("y", "clean", "base"), (np.int64, (n,), True)),
        **dict.fromkeys(("witness_point", "witness_level", "witness_step"), (np.int64, (m,), True)),
        "witness": (np.float32, (m, record.header.about.dimension if record.header.about else 0), True),
        "index": (np.int64, (n,), rules.described),
        "upper": (np.float64, (n,), True),
        "radius": (np.float64, (n,), proved),
        "certified": (np.bool_, (levels, n), proved),
        "prover": (np.int64, (n,), proved),
        "abstention": (np.float64, (n,), score.sampled),
        "errors": (np.int64, (levels + 1, n), bool(score.draws)),
        "witness_label": (np.int64, (m,), rules.described and not (score.sampled or score.draws or oblivious)),
        "padding": (np.float64, (n,), "padding" in arrays and not oblivious),
        "replayed": (np.bool_, (n,), "replayed" in arrays and proved and job.proofs),
    }
    for name, (dtype, shape, wanted) in expected.items():
        if (name in arrays) != wanted:
            yield f"the array {name} {'is missing' if wanted else 'does not belong in it'}"
        elif wanted and (arrays[name].dtype != np.dtype(dtype) or arrays[name].shape != shape):
            yield f"the array {name} is {arrays[name].dtype} {arrays[name].shape}, not {np.dtype(dtype)} {shape}"
        elif wanted and name != "witness" and (arrays[name] != arrays[name]).any():
            yield f"the array {name} holds NaN"
    ranges = {
        "witness_point": n - 1,
        "witness_level": levels,
        "witness_step": len(score.steps) + len(score.provers) - 1,
        "errors": score.draws,
    }
    for name, most in ranges.items():
        if name in arrays and not ((arrays[name] >= 0) & (arrays[name] <= most)).all():
            yield f"the array {name} leaves 0..{most}"
    if "replayed" in arrays and arrays["replayed"].any() and not score.proofs:
        yield "it counts proofs as replayed, and names none"
    stages = (*score.steps, *score.provers)
    seconds = (score.fit_s, record.header.train_s, *(stage.seconds for stage in stages))
    if not all(0 <= each < np.inf for each in seconds) or not all(0 <= stage.tried <= n for stage in stages):
        yield "a time, or a count of a stage's points, is not one that a run gives"
    if len(score.levels) != levels or list(job.eps) != sorted(set(job.eps)) or 0 < score.draws < LEAST_DRAWS:
        yield "its grid of ε, or its number of draws, is not one that a run makes"
    if not (score.alpha or 0) >= 0 or any(level.implied < 0 for level in score.levels):
        yield "its α, or a count of points, is negative or no number"
    if score.draws < 0 or (score.draws and job.identity.oblivious):
        yield "a row of its kind has no mean errors"
    if proved and (job.identity.oblivious or score.draws or score.false_certificate):
        yield "a row of its kind has no certificate"


def contradictions(record: Record, score: Score) -> Iterator[str]:
    arrays, grid = record.arrays, record.header.job.eps
    if "certified" not in arrays:
        return
    radius, correct = torch.tensor(arrays["radius"]), torch.tensor(arrays["clean"] == arrays["y"])
    derived = certified(radius, correct, grid, score.alpha).numpy()
    differ = (
        arrays["certified"] != derived if rules_of(record.header).exact_distances else arrays["certified"] & ~derived
    )
    yield from name_points(differ.any(0), "a certificate cannot be proven again: it does not follow from its radius")
    prover, first = arrays["prover"], len(score.steps)
    named = (first <= prover) & (prover < first + len(score.provers))
    yield from name_points(
        ~named & ((arrays["radius"] > 0) | (prover != -1)), "a certificate names no proof of the row"
    )
    for level, proved in enumerate(arrays["certified"]):
        yield from name_points(proved & broken_at(record, level), "a certified point is broken")


def name_points(bad: Tensor | NDArray[Any], complaint: str, rows: Tensor | None = None) -> Iterator[str]:
    """The `complaint`, if any of `bad` holds, with the first point concerned. `rows` are the points' numbers."""
    places = torch.as_tensor(bad).cpu().nonzero()[:, 0]
    culprits = (places if rows is None else rows.cpu()[places]).tolist()
    if culprits:
        yield f"{complaint} (point {culprits[0]}{f' and {len(culprits) - 1} more' if culprits[1:] else ''})"
