"""What is known about each point of a chunk: the radius proved, and the nearest error found.

An ε goes by its number in the grid, its level. `len(eps)` stands for "beyond them all".
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench.contracts.box import Box
from sepbench.contracts.errors import FalseCertificate
from sepbench.contracts.geometry import Threat
from sepbench.contracts.moves import Moves
from sepbench.contracts.task import Split
from sepbench.scoring.candidates import scaled, stretched
from sepbench.scoring.certificates import Proofs
from sepbench.scoring.judge import Judge

_DEEPER = 1.001
"""A witness on the very boundary may round the other way on another machine, so one this much deeper is preferred."""
_HALVINGS = 8


@dataclass(frozen=True)
class Finder:
    """The stage that candidates come from. Those that do not `count` only test certificates and spare proofs."""

    name: str
    number: int
    counts: bool = True


class Ledger:
    """Checks candidates against one fixed classifier. `first` is the number of the chunk's first point.

    `clean` are its answers at the points, if they are known.
    """

    def __init__(
        self, judge: Judge, points: Split, threat: Threat, box: Box | None, first: int = 0, clean: Tensor | None = None
    ) -> None:
        self.judge, self.points, self.threat, self.box, self._first = judge, points, threat, box, first
        self.moves = Moves.of(points, threat, box)
        self.grid = torch.tensor(threat.eps, dtype=torch.float64, device=points.x.device)
        self.flags: set[str] = set()
        self.clean = judge.labels(points.x) if clean is None else clean
        self.correct = self.clean == points.y
        self.proofs = Proofs(self.moves, self.correct, threat)
        self.upper = self.grid.new_full(points.y.shape, math.inf).where(self.correct, 0.0)
        self.nearest = self.upper.clone()
        """As `upper`, with the errors that do not count."""
        self.abstention = torch.full_like(self.upper, math.inf)
        """The distance to the nearest abstention that may hide an error."""
        self.witness, self.refused = points.x.clone(), points.x.clone()
        self.finder = torch.full_like(points.y, -1)
        self._earlier: list[tuple[Tensor, Tensor, Tensor]] = []

    def undecided(self, level: int) -> Tensor:
        return (self.upper > self.grid[level]) & ~self.proofs.certified[level]

    def level_of(self, gap: Tensor) -> Tensor:
        return torch.searchsorted(self.grid, gap.contiguous())

    def submit(self, source: Finder, rows: Tensor, candidates: Tensor, tally: Tensor, *, minimal: bool) -> None:
        """Judge valid `candidates` for the points `rows`, and lower `tally` (n,), the stage's own `upper`, to match."""
        moves = self.moves[rows]
        if minimal:
            for variant in stretched(moves, candidates, self.threat.eps):
                self._try(source, rows, variant, tally)
            if self.judge.sampled:  # Its tests are costly, and cannot tell such near inputs apart.
                new = ~torch.isclose(moves.distance(candidates)[:, None], self.grid, rtol=_DEEPER - 1, atol=0).any(1)
                rows, candidates = rows[new], candidates[new]
            else:
                self._try(source, rows, scaled(moves, candidates, _DEEPER), tally)
        self._try(source, rows, candidates, tally)

    def tighten(self) -> None:
        """Bisect from each witness toward its point, so that curves are tight between the grid's values."""
        rows = ((self.finder >= 0) & (self.upper > 0)).nonzero()[:, 0]
        if self.judge.sampled:
            return  # Near a boundary its answers cost the most, and are mostly abstentions.
        slack = self._wrong(rows, scaled(self.moves[rows], self.witness[rows], 0.99))
        rows = rows[slack]
        moves, witness = self.moves[rows], self.witness[rows]
        low = (self.proofs.lower[rows] / self.upper[rows])[:, None]
        high = torch.full_like(low, 0.99)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            wrong = self._wrong(rows, scaled(moves, witness, middle))[:, None]
            low, high = low.where(wrong, middle), middle.where(wrong, high)
        finders = self.finder.clone()
        self._try(Finder("bisection", 0), rows, scaled(moves, witness, high * _DEEPER), self.upper.clone())
        self.finder = finders

    def test_proofs(self) -> None:
        """Hold new proofs against the errors that are already known."""
        self._refute(torch.arange(len(self.upper), device=self.upper.device), self.nearest, "an earlier stage")

    def close(self) -> dict[str, Tensor]:
        """The chunk's arrays. Each witness holds when all are asked together, as `sepbench verify` will ask."""
        rows = (self.finder >= 0).nonzero()[:, 0]
        while self.judge.repeatable and len(lost := rows[~self._wrong(rows, self.witness[rows])]):
            self.flags.add("witness-lost")
            for row in lost.tolist():
                self._fall_back(row)
            rows = (self.finder >= 0).nonzero()[:, 0]
        if not self.judge.trusted:
            self.proofs.stop_short_of(self.abstention)
        arrays = {
            "clean": self.clean,
            "upper": self.upper,
            "witness": self.witness[rows],
            "witness_point": rows + self._first,
            "witness_level": self.level_of(self.upper[rows]),
            "witness_step": self.finder[rows],
            "radius": self.proofs.lower,
            "prover": self.proofs.prover,
        }
        if self.judge.sampled:
            return arrays | {"abstention": self.abstention}
        return arrays | {"witness_label": self.judge.labels(self.witness[rows], self.points.x[rows])}

    def _wrong(self, rows: Tensor, x: Tensor) -> Tensor:
        return self.judge.wrong(x, self.points.y[rows], self.points.x[rows])

    def _try(self, source: Finder, rows: Tensor, candidates: Tensor, tally: Tensor) -> None:
        """Ask about the candidates that would improve on `tally`: by a level or, where asking is cheap, in distance."""
        gap = self.moves[rows].distance(candidates)
        better = self.level_of(gap) < self.level_of(tally[rows])
        if not self.judge.sampled:
            better |= gap * _DEEPER**2 < tally[rows]
        better[better.clone()] = self.judge.worth_asking(candidates[better], self.points.y[rows[better]])
        rows, candidates, gap = rows[better], candidates[better], gap[better]
        if not len(rows):
            return
        wrong, unsure = self.judge.verdict(candidates, self.points.y[rows], self.points.x[rows])
        self.abstention[rows[unsure]] = self.abstention[rows[unsure]].minimum(gap[unsure])
        scored = ~wrong & (gap <= self.grid[-1])
        self.refused[rows[scored]] = candidates[scored]
        hits = wrong.nonzero()[:, 0]
        if not self.judge.sampled:
            # Once more, in another batch: a lucky witness would spare its point all further attack.
            hits = hits[self._wrong(rows[hits], candidates[hits])]
        rows, candidates, gap = rows[hits], candidates[hits], gap[hits]
        tally[rows], self.nearest[rows] = gap, self.nearest[rows].minimum(gap)
        self._refute(rows, gap, f"attack {source.name!r}")
        if source.counts:
            nearer = gap < self.upper[rows]
            rows, candidates, gap = rows[nearer], candidates[nearer], gap[nearer]
            spare = rows[(self.finder[rows] >= 0) & (self.upper[rows] <= self.grid[-1])]
            self._earlier.append((spare, self.witness[spare], self.finder[spare]))
            self.upper[rows], self.witness[rows], self.finder[rows] = gap, candidates, source.number

    def _refute(self, rows: Tensor, gap: Tensor, name: str) -> None:
        """Void the certificates that errors at `gap` contradict. Raises `FalseCertificate` for a deterministic one."""
        lower = self.proofs.lower[rows]
        against = (lower > 0) & (gap <= lower) & gap.isfinite()
        if not against.any():
            return
        row = int(rows[against][0])
        if self.proofs.alpha == 0:
            radius, found = float(lower[against][0]), float(gap[against][0])
            raise FalseCertificate(
                f"{self.proofs.author(row)} certified point {row + self._first} to radius {radius:.6g}, "
                f"but {name} found an error at distance {found:.6g}"
            )
        self.flags.add("certificate-broken")
        self.proofs.withdraw(rows[against])

    def _fall_back(self, row: int) -> None:
        """Replace a witness that did not hold by the nearest that does: an earlier one, or one farther along it."""
        point, moves, failed = self.points[row : row + 1], self.moves[row : row + 1], float(self.upper[row])
        farther = stretched(moves, self.witness[row : row + 1].clone(), self.threat.eps)
        options = [(variant, int(self.finder[row])) for variant in farther]
        options += [(kept[rows == row], int(by[rows == row])) for rows, kept, by in self._earlier if row in rows]
        self.upper[row], self.finder[row] = math.inf, -1
        for option, number in options:
            gap = float(moves.distance(option))
            if failed * (1 + 1e-5) < gap < self.upper[row] and self.judge.wrong(option, point.y, point.x):
                self.upper[row], self.witness[row], self.finder[row] = gap, option[0], number
