"""Appendix E's protocol: each test point faces a fresh secret draw of the defense, for k queries."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sepbench.contracts.adversary import Oblivious
from sepbench.contracts.errors import BudgetExceeded
from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import ABSTAIN, Redrawable
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.setting import Setting
from sepbench.contracts.target import Target
from sepbench.contracts.task import Split
from sepbench.host.quiet import clock
from sepbench.results.header import StepReport
from sepbench.scoring.candidates import admit
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.diagnostics import PROBES
from sepbench.scoring.findings import Findings
from sepbench.scoring.judge import Judge


@dataclass
class _Block:
    """Answers up to k rows, one at a time, and stops at the first witness."""

    judge: Judge
    point: Split
    setting: Setting
    eps: float
    k: int
    asked: list[Tensor] = field(default_factory=list)
    won: bool = False
    abstention: float = math.inf
    """The distance to the nearest valid query on which it abstained."""

    def __call__(self, x: Tensor) -> Tensor:
        answers, moves = [self.point.y[:0]], Moves.of(self.point, self.setting.threat, self.setting.box)
        for row in x.detach().to(self.point.x, copy=True).reshape(-1, 1, self.point.x.shape[1]):
            if self.won or len(self.asked) == self.k:
                raise BudgetExceeded
            if not moves.rules.plain and len(mended := admit(moves, row, self.eps)[1]):
                row = mended  # The player may know only the plain ball.
            self.asked.append(row)
            answers.append(self.judge.labels(row))
            gap = float(moves.distance(row))
            valid = bool(moves.holds(row)) and gap <= self.eps
            if valid and answers[-1] == ABSTAIN:
                self.abstention = min(self.abstention, gap)
            self.won = bool(valid and self.judge.breaks(answers[-1], self.point.y))
        return torch.cat(answers)


def face_oblivious(adversary: Oblivious, contestant: Contestant, points: Split) -> Findings:
    """Each ε is a game of its own. A witness is stored with the queries before it, which a lazy draw remembers."""
    setting, start, queries = contestant.setting, clock(), 0
    clean = torch.cat([contestant.secret(i, x)[1] for i, x in enumerate(points.x.split(1))])
    rows = (clean == points.y).nonzero()[:, 0]
    homework: list[Target] = []
    abstention = torch.full_like(clean, math.inf, dtype=torch.float64).where(clean != ABSTAIN, 0.0)
    lost: list[tuple[int, _Block]] = []

    def draw(generator: torch.Generator) -> Target:
        homework.append(Target(contestant.exposed(contestant.draw(generator)), setting, points))
        return homework[-1]

    wins: list[tuple[int, int, list[Tensor]]] = []
    for level, eps in enumerate(setting.threat.eps):
        if eps == 0 or not len(rows):
            continue
        with global_seed(seed_of("attack", contestant.seed, level)):
            play = adversary.prepare(draw, points.x[rows], points.y[rows], eps)
            for place, row in enumerate(rows.tolist()):
                point = points[row : row + 1]
                block = _Block(contestant.secret(row, point.x)[0], point, setting, eps, adversary.k)
                with suppress(BudgetExceeded):
                    play(place, block)
                queries += len(block.asked)
                abstention[row] = abstention[row].clamp(max=block.abstention)
                if block.won:
                    wins.append((row, level, block.asked))
                elif place < PROBES:
                    lost.append((row, block))
        queries += sum(target.queries for target in homework)
        homework.clear()

    def numbers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64)

    arrays = {
        "y": points.y,
        "clean": clean,
        "witness": torch.cat([points.x[:0], *(asked[-1] for _, _, asked in wins)]),
        "witness_point": numbers([row for row, _, _ in wins]),
        "witness_level": numbers([level for _, level, _ in wins]),
        "witness_step": numbers([0] * len(wins)),
        "lead_in": torch.cat([points.x[:0], *(query for _, _, asked in wins for query in asked[:-1])]),
        "lead_in_witness": numbers([i for i, (_, _, asked) in enumerate(wins) for _ in asked[:-1]]),
    }
    rows_won = arrays["witness_point"].to(clean.device)
    gaps = Moves.of(points, setting.threat, setting.box)[rows_won].distance(arrays["witness"])
    arrays["upper"] = (
        gaps.new_full(clean.shape, math.inf).where(clean == points.y, 0.0).scatter_reduce(0, rows_won, gaps, "amin")
    )
    if contestant.judge.sampled:
        arrays["abstention"] = abstention
    flags = {"stateful"} if _remembers(contestant, lost) else set()
    flags |= {"no-gradient-or-proof"} if contestant.unchecked_stand_in else set()
    found = tuple(arrays["witness_level"].bincount(minlength=len(setting.threat.eps)).tolist())
    report = StepReport(
        name="oblivious",
        access="black-box",
        reason="",
        tried=len(rows),
        queries=queries,
        seconds=clock() - start,
        alone=found,
    )
    return Findings(arrays, (report,), len(rows), found, flags=frozenset(flags))


def _remembers(contestant: Contestant, lost: list[tuple[int, _Block]]) -> bool:
    """Whether answers have changed, or a draw loses a game that it won once it had been shown the clean point."""
    if contestant.watch and contestant.watch.changed():
        return True
    if contestant.trusted or not contestant.judge.repeatable or not isinstance(contestant.classifier, Redrawable):
        return False
    for row, block in lost:
        again = _Block(contestant.unasked(row), block.point, block.setting, block.eps, block.k)
        with suppress(BudgetExceeded):
            again(torch.cat([block.point.x[:0], *block.asked]))
        if again.won:
            return True
    return False
