"""What is known about each point: the smallest ε at which it is broken, and the largest at which it is safe.

ε values go by their number in the grid, their level. `len(eps)` means "at none of them".
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sepbench.contracts.adversary import Step
from sepbench.contracts.errors import FalseCertificate, PluginError
from sepbench.contracts.geometry import Box, Threat, distance, length, shrink
from sepbench.contracts.task import Split
from sepbench.scoring.certificates import Proof
from sepbench.scoring.judge import Judge

_ROUNDING = 1e-5


class Ledger:
    """Checks candidates, and keeps each point's nearest witness."""

    def __init__(
        self, judge: Judge, points: Split, correct: Tensor, proof: Proof | None, threat: Threat, box: Box | None
    ) -> None:
        self.judge, self.points, self.correct, self.threat, self.box = judge, points, correct, threat, box
        self.never = len(threat.eps)
        self.level = correct * self.never
        self.witness = points.x.clone()
        self.finder = torch.full_like(self.level, -1)
        self.flags: set[str] = set()
        self.alpha = None if proof is None else proof.alpha
        self.radius = correct.double() * 0 if proof is None else proof.radius.clone()
        self.certified = correct.new_zeros(self.never, len(points)) if proof is None else proof.certified.clone()
        self._earlier: list[tuple[Tensor, Tensor, int]] = []
        self._grid = torch.tensor(threat.eps, dtype=torch.float64, device=points.x.device)

    def undecided(self, level: int) -> Tensor:
        return (self.level > level) & ~self.certified[level]

    def submit(self, step: Step, number: int, rows: Tensor, proposed: object, eps: float, best: Tensor) -> None:
        """Judge what `step` proposed for the points `rows`, and lower `best` (n,), its own tally, to match."""
        x, y = self.points.x[rows], self.points.y[rows]
        for candidates in shaped(proposed, x, step.name):
            usable, candidates = self._admit(step, x, candidates, eps)
            for variant in self._variants(x, candidates) if step.minimal else [candidates]:
                gap = distance(variant, x, self.threat.norm)
                level = torch.searchsorted(self._grid, gap)
                ask = (usable & (level < best[rows])).nonzero()[:, 0]
                hits = ask[self.judge.wrong(variant[ask], y[ask])]
                if not self.judge.sampled:
                    # Once more, in another batch: a lucky witness would spare its point all further attack.
                    hits = hits[self.judge.wrong(variant[hits], y[hits])]
                best[rows[hits]] = level[hits]
                self._enter(rows[hits], variant[hits], level[hits], gap[hits], step, number)

    def refute(self, rows: Tensor, evidence: str) -> None:
        """Void the certificates of `rows`. For a deterministic certificate that ends the job."""
        if self.alpha == 0:
            raise FalseCertificate(evidence)
        self.flags.add("certificate-broken")
        self.radius[rows] = 0
        self.certified[:, rows] = False

    def confirm(self) -> Tensor:
        """The rows with a witness, each of which holds when all are asked together, as `sepbench verify` will ask."""
        while True:
            rows = (self.finder >= 0).nonzero()[:, 0]
            if not self.judge.repeatable:
                return rows
            lost = rows[~self.judge.wrong(self.witness[rows], self.points.y[rows])]
            if not len(lost):
                return rows
            self.flags.add("witness-lost")
            for row in lost.tolist():
                self._fall_back(row)

    def _fall_back(self, row: int) -> None:
        """Replace a witness that did not hold by the best at a larger ε: an earlier one, or one farther along it."""
        x, y, failed = self.points.x[row : row + 1], self.points.y[row : row + 1], int(self.level[row])
        farther = self._variants(x, self.witness[row : row + 1].clone())
        options = [(variant, int(self.finder[row])) for variant in farther]
        options += [(witness[rows == row], number) for rows, witness, number in self._earlier if row in rows]
        self.level[row], self.finder[row] = self.never, -1
        for option, number in options:
            level = int(torch.searchsorted(self._grid, distance(option, x, self.threat.norm)))
            if failed < level < self.level[row] and self.judge.wrong(option, y):
                self.level[row], self.witness[row], self.finder[row] = level, option[0], number

    def _admit(self, step: Step, x: Tensor, candidates: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Which candidates to judge. An overshoot by rounding is mended; a larger one is flagged and ignored."""
        norm = self.threat.norm
        offered = candidates.isfinite().all(1)
        candidates = candidates.where(offered[:, None], x)
        if step.minimal:
            return offered, shrink(x, candidates, torch.inf, norm, self.box)
        mended = shrink(x, candidates, eps, norm, self.box)
        rounding = _ROUNDING * eps + 2 * torch.finfo(x.dtype).eps * (length(x, norm) + length(mended, norm))
        overstepped = distance(mended, candidates, norm) > rounding
        if overstepped.any():
            self.flags.add(f"overstep:{step.name}")
        return offered & ~overstepped, mended

    def _variants(self, x: Tensor, candidates: Tensor) -> Iterator[Tensor]:
        """The candidate's direction at each ε, then the candidate itself.

        Deeper points come first, because one on the very boundary may round the other way on another machine.
        """
        norm = self.threat.norm
        delta = candidates.double() - x.double()
        unit = delta / length(delta, norm).clamp(min=1e-300)[:, None]
        for eps in self.threat.eps:
            yield shrink(x, x.double() + unit * eps, eps, norm, self.box)
        yield shrink(x, x.double() + delta * 1.001, torch.inf, norm, self.box)
        yield candidates

    def _enter(self, rows: Tensor, witness: Tensor, level: Tensor, gap: Tensor, step: Step, number: int) -> None:
        against = (gap < self.radius[rows]) | self.certified[level, rows]
        if against.any():
            row, found = int(rows[against][0]), float(gap[against][0])
            self.refute(
                rows[against],
                f"it certified point {row} to radius {float(self.radius[row]):.6g}, but attack {step.name!r} "
                f"found an error at distance {found:.6g}",
            )
        nearer = level < self.level[rows]
        rows = rows[nearer]
        self._earlier.append((rows, witness[nearer], number))
        self.level[rows], self.witness[rows], self.finder[rows] = level[nearer], witness[nearer], number


def shaped(proposed: object, x: Tensor, name: str) -> Tensor:
    """An attack's answer as (k, n, d) on the device of `x`."""
    if not isinstance(proposed, Tensor) or proposed.ndim not in (2, 3) or proposed.shape[-2:] != x.shape:
        got = f"shape {tuple(proposed.shape)}" if isinstance(proposed, Tensor) else type(proposed).__name__
        raise PluginError(f"attack {name!r} returned {got}, not candidates of shape {tuple(x.shape)}.")
    return proposed.detach().to(x.device).reshape(-1, *x.shape)
