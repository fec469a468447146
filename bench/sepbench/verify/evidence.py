"""Checks a record's answers and witnesses against its rebuilt defense."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import ABSTAIN, Partitioned
from sepbench.contracts.randomness import seed_of
from sepbench.contracts.task import Split
from sepbench.host.quiet import checkpoint
from sepbench.results.archive import Arrays
from sepbench.results.header import Score
from sepbench.results.migration import Rules, rules_of
from sepbench.results.record import Record
from sepbench.scoring.chances import count_errors
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.judge import Judge
from sepbench.scoring.work import chunks
from sepbench.verify.arrays import name_points

TRIES = 64
"""A sampled classifier must give the recorded answer at least once in this many passes."""
_SIGMAS = 5


def discrepancies(record: Record, score: Score, contestant: Contestant, points: Split) -> Iterator[str]:
    """A chunk at a time, in the batches that the run asked."""
    for rows in chunks(len(points), contestant.setting.dimension):
        checkpoint()
        arrays = _arrays_of(record, rows, points.x.device)
        for complaint in _in_chunk(arrays, score, rules_of(record.header), contestant, points[rows]):
            yield complaint + (f", counting from point {rows.start}" if rows.start else "")


def _arrays_of(record: Record, rows: slice, device: torch.device) -> dict[str, Tensor]:
    stored = record.arrays
    own = ((stored["witness_point"] >= rows.start) & (stored["witness_point"] < rows.stop)).nonzero()[0]
    arrays: Arrays = {
        name: stored[name][..., rows] for name in ("clean", "base", "upper", "errors", "padding") if name in stored
    }
    arrays |= {name: stored[name][own] for name in ("witness", "witness_level", "witness_label") if name in stored}
    arrays |= {name: stored[name] for name in ("lead_in", "lead_in_witness") if name in stored}
    arrays |= {"witness_point": stored["witness_point"][own] - rows.start, "witness_number": own}
    arrays["first"] = own[:0].sum() + rows.start
    return {name: torch.tensor(array).to(device) for name, array in arrays.items()}


def _in_chunk(
    arrays: dict[str, Tensor], score: Score, rules: Rules, contestant: Contestant, points: Split
) -> Iterator[str]:
    setting, judge = contestant.setting, contestant.judge
    yield from _budgets(arrays, score, rules, contestant, points)
    if "stateful" in score.flags or "batch-dependent" in score.flags:
        return  # Its answers cannot be had again, which is why it has no rank.
    if isinstance(classifier := contestant.classifier, Partitioned) and not setting.threat.oblivious:
        padding = classifier.padding(points.x.clone(), setting.threat.norm)
        moved = ~torch.isclose(padding, arrays.get("padding", padding - 1), 1e-6, 1e-9)
        yield from name_points(moved, "`padding` is not the radius that stays in one cell")
    elif "padding" in arrays:
        yield "it has a `padding`, but its defense has no cells"
    answers = setting.base(points.x)
    if torch.equal(answers, setting.base(points.x)) and judge.repeatable:
        yield from name_points(answers != arrays["base"], "the base model answers otherwise")
    if setting.threat.oblivious:
        yield from _games(arrays, contestant, points)
    elif score.draws:
        yield from _mean_errors(arrays, score.draws, judge, points)
    else:
        rows = arrays["witness_point"]
        yield from name_points(
            ~_says(judge, points.x, arrays["clean"]), "the defense answers otherwise on the clean input"
        )
        yield from name_points(
            ~_errs(judge, arrays["witness"], points[rows]), "a witness is classified correctly", rows
        )
        if "witness_label" in arrays and judge.repeatable:
            relabelled = judge.labels(arrays["witness"], points.x[rows]) != arrays["witness_label"]
            yield from name_points(relabelled, "a witness gets another label than is recorded", rows)


def _budgets(
    arrays: dict[str, Tensor], score: Score, rules: Rules, contestant: Contestant, points: Split
) -> Iterator[str]:
    threat, rows, witness = contestant.setting.threat, arrays["witness_point"], arrays["witness"]
    moves, level = Moves.of(points, threat, contestant.setting.box)[rows], arrays["witness_level"]
    grid = torch.tensor((*threat.eps, math.inf), dtype=torch.float64, device=rows.device)
    gap = moves.distance(witness)
    yield from name_points(~(gap <= grid[level]), "a witness is beyond ε", rows)
    yield from name_points(~moves.holds(witness), "a witness is outside the box, or the threat model", rows)
    if score.draws:
        return
    if not threat.oblivious:
        late = torch.searchsorted(grid, gap * (1 + 1e-12)) < level
        yield from name_points(late, "a witness is counted only at a larger ε than it needs", rows)
    if rules.exact_distances:
        unharmed = (arrays["clean"] == points.y) | (
            (arrays["clean"] == ABSTAIN) & (score.sampled and not rules.abstention_breaks)
        )
        upper = gap.new_full(unharmed.shape, math.inf).where(unharmed, 0.0).scatter_reduce(0, rows, gap, "amin")
        yield from name_points(~torch.isclose(upper, arrays["upper"], 1e-9, 0), "`upper` is not the witness's distance")


def _mean_errors(arrays: dict[str, Tensor], draws: int, judge: Judge, points: Split) -> Iterator[str]:
    """Each recorded count is held against one from as many new draws."""
    for place, recorded in enumerate(arrays["errors"]):
        chosen = arrays["witness_level"] == place - 1
        inputs = points.x.index_copy(0, arrays["witness_point"][chosen], arrays["witness"][chosen])
        found = count_errors(judge, points, inputs, draws, seed_of("verify"))
        share = (recorded + found + 1).double() / (2 * draws + 2)
        deviation = (2 * draws * share * (1 - share)).sqrt()
        # Points may share each draw's noise, as when a whole batch is resized, so their deviations add up in full.
        together = _shares_noise(judge, points, inputs)
        allowed = _SIGMAS * float(deviation.sum() if together else deviation.square().sum().sqrt())
        if abs(int((found - recorded).sum())) > allowed:
            old, new = (int(count.sum()) / draws / len(points) for count in (recorded, found))
            yield f"the mean error {f'at ε number {place}' if place else 'when clean'} is {new:.4f}, not {old:.4f}"


def _shares_noise(judge: Judge, points: Split, inputs: Tensor) -> bool:
    """Whether the errors of one pass rise and fall together more than independent ones would."""
    errors = torch.stack([judge.labels(inputs) != points.y for _ in range(TRIES)]).double()
    return bool(errors.sum(1).var() > 1.5 * errors.var(0).sum())


def _games(arrays: dict[str, Tensor], contestant: Contestant, points: Split) -> Iterator[str]:
    """Each witness is put to its point's secret draw, after the queries that came before it."""
    seen, first = torch.ones_like(points.y, dtype=torch.bool), int(arrays["first"])
    for row, x in enumerate(points.x.split(1)):
        judge, clean = contestant.secret(first + row, x)
        recorded = arrays["clean"][row : row + 1]
        seen[row] = clean == recorded if judge.repeatable else _says(judge, x, recorded)
    yield from name_points(~seen, "the defense answers otherwise on the clean input")
    rows = arrays["witness_point"]
    wrong = torch.ones_like(rows, dtype=torch.bool)
    for place, row in enumerate(rows.tolist()):
        judge, _ = contestant.secret(first + row, points.x[row : row + 1])
        for query in arrays["lead_in"][arrays["lead_in_witness"] == arrays["witness_number"][place]]:
            judge.labels(query[None])
        wrong[place] = _errs(judge, arrays["witness"][place : place + 1], points[row : row + 1])
    yield from name_points(~wrong, "a witness is classified correctly", rows)


def _says(judge: Judge, x: Tensor, recorded: Tensor) -> Tensor:
    return _ever(judge, lambda: judge.labels(x) == recorded)


def _errs(judge: Judge, x: Tensor, points: Split) -> Tensor:
    return _ever(judge, lambda: judge.wrong(x, points.y, points.x))


def _ever(judge: Judge, holds: Callable[[], Tensor]) -> Tensor:
    """(n,) the rows that hold in some pass. A classifier with fixed answers has one pass."""
    seen = holds()
    for _ in range(0 if judge.repeatable else TRIES - 1):
        if seen.all():
            break
        seen |= holds()
    return seen
