"""Recomputes a record's floors."""

import math
from collections.abc import Iterator

from sepbench.contracts.geometry import Threat
from sepbench.contracts.task import Task
from sepbench.results.header import Score
from sepbench.results.migration import rules_of
from sepbench.results.record import Record
from sepbench.results.rows import broken_at
from sepbench.scoring.floor import Conflicts
from sepbench.separation.whole import floor_of_all


def wrong_floors(record: Record, score: Score, task: Task, threat: Threat, found: list[Conflicts]) -> Iterator[str]:
    """Where a cover was not solved to the end, another solver may stop at another bound below its size."""
    for index, (level, at) in enumerate(zip(score.levels, found, strict=True)):
        where, floor, eps = f"eps={at.eps:g}", at.floor, at.eps * threat.conflict_scale
        settled = at.relaxed or floor.lower == floor.upper
        if level.separation != floor.lower if settled else not 0.9 * floor.lower <= level.separation <= floor.upper:
            yield f"{where}: separation is {floor.lower:.6g}, not {level.separation:.6g}"
        if level.separation_upper != floor.upper if settled else not floor.lower <= level.separation_upper <= 1:
            yield f"{where}: separation_upper is {floor.upper:.6g}, not {level.separation_upper:.6g}"
        broken = broken_at(record, index)
        count = 0 if threat.oblivious or score.draws else at.implied(broken)
        if abs(count - level.implied) > (0 if settled else round(floor.n * (floor.upper - floor.lower))):
            yield f"{where}: conflicts among the survivors imply {count} more broken points, not {level.implied}"
        known = task.closed_form(threat.norm, eps) if task.closed_form else None
        if (level.closed_form is None) != (known is None) or abs((known or 0) - (level.closed_form or 0)) > 1e-9:
            yield f"{where}: the closed form is {known}, not {level.closed_form}"
        if level.separation_all is not None or level.n_all or rules_of(record.header).described:
            whole = floor_of_all(task, threat.at(at.eps), relaxed=at.relaxed)
            stated = math.nan if level.separation_all is None else level.separation_all
            if not 2 * whole.lower - whole.upper <= stated <= whole.upper or level.n_all != whole.n:
                yield f"{where}: separation_all is {whole.lower:.6g}, not {stated:.6g}"
