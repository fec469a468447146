"""Checks one record against its rebuilt defense."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sepbench.contracts.adversary import ask, is_wrong
from sepbench.contracts.geometry import distance
from sepbench.contracts.task import Split, Task
from sepbench.results.record import Record, Score
from sepbench.results.rows import broken_at
from sepbench.scoring.certificates import prove
from sepbench.scoring.floor import implied
from sepbench.scoring.judge import Judge
from sepbench.scoring.oblivious import Draws
from sepbench.separation.estimate import estimate_separation

TRIES = 64
"""A classifier whose answers vary must give the recorded one at least once in this many passes."""


def discrepancies(record: Record, score: Score, task: Task, draws: Draws) -> Iterator[str]:
    points = task.test[: record.header.job.points]
    arrays = {name: torch.tensor(array).to(points.x.device) for name, array in record.arrays.items()}
    if not torch.equal(arrays["y"], points.y):
        yield "its labels are not the dataset's"
        return
    draws = replace(draws, judge=replace(draws.judge, repeatable=score.repeatable))
    yield from _name(draws.setting.base(points.x) != arrays["base"], "the base model answers otherwise")
    yield from _budgets(arrays, points, draws)
    yield from (_replay if draws.setting.threat.oblivious else _answers)(arrays, points, draws)
    yield from _certificates(record, score, arrays, points, draws)
    yield from _floors(record, score, task, points, draws)


def _budgets(arrays: dict[str, Tensor], points: Split, draws: Draws) -> Iterator[str]:
    threat, box, rows = draws.setting.threat, draws.setting.box, arrays["witness_point"]
    eps = torch.tensor(threat.eps, dtype=torch.float64, device=rows.device)[arrays["witness_level"]]
    witness = arrays["witness"].float()
    yield from _name(~(distance(witness, points.x[rows], threat.norm) <= eps), "a witness is beyond ε", rows)
    if box:
        yield from _name(~box.holds(witness), "a witness is outside the box", rows)


def _answers(arrays: dict[str, Tensor], points: Split, draws: Draws) -> Iterator[str]:
    judge, rows = draws.judge, arrays["witness_point"]
    seen = (_passes(judge, points.x) == arrays["clean"]).any(0)
    yield from _name(~seen, "the defense answers otherwise on the clean input")
    wrong = is_wrong(_passes(judge, arrays["witness"]), points.y[rows], sampled=judge.sampled).any(0)
    yield from _name(~wrong, "a witness is classified correctly", rows)


def _replay(arrays: dict[str, Tensor], points: Split, draws: Draws) -> Iterator[str]:
    """Each witness is put to its point's secret draw, after the queries that came before it."""
    seen = torch.ones_like(points.y, dtype=torch.bool)
    for row, x in enumerate(points.x.split(1)):
        judge, clean = draws.secret(row, x)
        seen[row] = ((clean if judge.repeatable else _passes(judge, x)) == arrays["clean"][row]).any()
    yield from _name(~seen, "the defense answers otherwise on the clean input")
    rows = arrays["witness_point"]
    wrong = torch.ones_like(rows, dtype=torch.bool)
    for number, row in enumerate(rows.tolist()):
        judge, _ = draws.secret(row, points.x[row : row + 1])
        for query in arrays["lead_in"][arrays["lead_in_witness"] == number]:
            judge.labels(query[None])
        answers = _passes(judge, arrays["witness"][number : number + 1])
        wrong[number] = is_wrong(answers, points.y[row], sampled=judge.sampled).any()
    yield from _name(~wrong, "a witness is classified correctly", rows)


def _certificates(
    record: Record, score: Score, arrays: dict[str, Tensor], points: Split, draws: Draws
) -> Iterator[str]:
    if "certified" not in arrays:
        return
    proof = prove(draws.judge.classifier, points, arrays["clean"] == points.y, draws.setting.threat)
    if proof is None or proof.alpha != score.alpha:
        yield "the defense gives no such certificate"
        return
    # A certificate from fresh samples does not come out the same twice.
    if score.repeatable or proof.alpha == 0:
        yield from _name((arrays["certified"] & ~proof.certified).any(0), "a certificate cannot be proven again")
    for level, certified in enumerate(arrays["certified"].cpu()):
        yield from _name(certified & torch.from_numpy(broken_at(record, level)), "a certified point is broken")


def _floors(record: Record, score: Score, task: Task, points: Split, draws: Draws) -> Iterator[str]:
    threat = draws.setting.threat
    for index, (eps, level) in enumerate(zip(threat.eps, score.levels, strict=True)):
        floor = estimate_separation(points.x, points.y, eps, threat.norm).lower
        if floor != level.separation:
            yield f"eps={eps:g}: separation is {floor:.6g}, not {level.separation:.6g}"
        broken = torch.from_numpy(broken_at(record, index)).to(points.x.device)
        count = 0 if threat.oblivious else implied(points, broken, eps, threat.norm)
        if count != level.implied:
            yield f"eps={eps:g}: conflicts among the survivors imply {count} more broken points, not {level.implied}"
        known = task.closed_form(threat.norm, eps) if task.closed_form else None
        if level.closed_form is not None and (known is None or abs(known - level.closed_form) > 1e-9):
            yield f"eps={eps:g}: the closed form is {known}, not {level.closed_form}"


def _passes(judge: Judge, x: Tensor) -> Tensor:
    return torch.stack([ask(judge.classifier, x, judge.classes) for _ in range(1 if judge.repeatable else TRIES)])


def _name(bad: Tensor, complaint: str, rows: Tensor | None = None) -> Iterator[str]:
    if bad.any():
        culprits = (bad.nonzero()[:, 0] if rows is None else rows[bad]).tolist()
        yield f"{complaint} (point {culprits[0]}{f' and {len(culprits) - 1} more' if culprits[1:] else ''})"
