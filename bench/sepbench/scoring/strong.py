"""The label-aware protocol: one fixed classifier faces quick bounds, attacks and searches, a chunk at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from sepbench.contracts.adversary import Cascade
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.stage import Evidence, Method
from sepbench.contracts.task import Split
from sepbench.host import progress
from sepbench.host.mapped import mapped_zeros, release
from sepbench.plugins.specs import Bound
from sepbench.scoring.candidates import admit
from sepbench.scoring.certificates import certified
from sepbench.scoring.chances import Chances, draws_for
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.diagnostics import PROBES
from sepbench.scoring.doubts import attack_flags, reach_flags
from sepbench.scoring.findings import Findings
from sepbench.scoring.history import History
from sepbench.scoring.ledger import Finder, Ledger
from sepbench.scoring.lineup import attack_methods
from sepbench.scoring.narrowing import attack_everywhere, narrow
from sepbench.scoring.provers import Provers
from sepbench.scoring.stages import Audit, Chunk, Entrant, run_attack
from sepbench.scoring.work import affordable, chunks

BASE_ERRORS = "ambush"
"""The name of the step that is credited with `Contestant.base_errors`."""


@dataclass(frozen=True)
class Course:
    """Which parts of the protocol run, and from what start."""

    audit: bool = True
    """Attack some decided points too, and test the attacks themselves."""
    search: bool = True
    """After the attacks, run the proofs that search."""
    at_grid: bool = True
    """Aim those at the ε of the grid."""
    proofs_only: bool = False
    """Errors are wanted only to spare the searches, so a classifier that no verifier can read is not attacked."""
    narrow: bool = False
    """Narrow each point's own bracket."""
    history: History | None = None


USUAL = Course()


@dataclass(eq=False)
class _Contest:
    contestant: Contestant
    attacks: list[Entrant]
    credited: list[Entrant]
    """The step for the base model's errors, if they count."""
    provers: Provers
    course: Course
    audit: int
    points: int
    flags: set[str] = field(default_factory=set)
    alphas: dict[int, float] = field(default_factory=dict)
    audited: int = 0
    continued: bool = False
    decided: list[Tensor] = field(default_factory=list)
    """For each finished chunk: how many points are broken, and how many proved, at each ε."""

    @property
    def entrants(self) -> list[Entrant]:
        """In the order of their numbers."""
        return [*self.attacks, *self.credited, *self.provers.all]

    def fixed(self, points: Split, first: int) -> dict[str, Tensor]:
        who, course, setting = self.contestant, self.course, self.contestant.setting
        ledger = Ledger(who.judge, points, setting.threat, setting.box, first)
        chunk = Chunk(ledger, who.target(points), who.seed, self._place(points, first))
        progress.describe(partial(self._so_far, ledger))
        if course.history:
            self.continued |= course.history.restore(chunk, first, self.entrants)
            chunk.watchers.append(partial(course.history.keep, chunk, first, self.entrants))
        self.provers.bound(chunk)
        if not course.proofs_only or ledger.proofs.alpha is not None:
            self._attack(chunk)
        if course.narrow:
            attack_everywhere(self.attacks, chunk)
        if self.credited and not first:
            self._enter_base_errors(ledger)
        for _ in range(2):  # The second time only for witnesses that began far too deep.
            ledger.tighten()
        if course.narrow:
            narrow(self.provers, chunk, search=False)
        if course.search and course.at_grid:
            self.provers.search(chunk)
        if course.search and course.narrow:
            narrow(self.provers, chunk, search=True)
        if not (self.credited or first):
            self._enter_base_errors(ledger)  # They do not count, but may refute a certificate.
        if course.history and len(points) < self.points:
            course.history.keep(chunk, first, self.entrants, now=True)
        if _undecided(ledger).any():
            self._doubt(chunk, first)
        arrays = ledger.close()
        if who.watch:
            held = (ledger.refused != points.x).any(1).nonzero()[: max(2, affordable(8 * PROBES, setting)), 0]
            if who.watch.changed() or who.watch.differs_from_a_copy(ledger.refused[held]):
                self.flags.add("stateful")
        self.alphas |= {number: max(a, self.alphas.get(number, 0.0)) for number, a in ledger.proofs.alphas.items()}
        self.decided.append(_counts(ledger))
        self._close(chunk)
        return arrays

    def random(self, points: Split, first: int, draws: int) -> dict[str, Tensor]:
        who = self.contestant
        if not self.attacks:
            raise NotApplicable("its answers are random, so there is nothing to prove. Name an attack")
        ledger = Chances(who.judge, points, who.setting, first, draws, who.seed)
        chunk = Chunk(ledger, who.target(points), who.seed, self._place(points, first))
        self._attack(chunk)
        if not first:
            self.flags.update(reach_flags(self._ran, chunk.target, points[: self._probes], proved=False))
        self._close(chunk)
        return ledger.close()

    @property
    def _ran(self) -> list[Entrant]:
        return [attack for attack in self.attacks if not attack.declined]

    @property
    def _probes(self) -> int:
        return max(1, affordable(PROBES, self.contestant.setting))

    def _place(self, points: Split, first: int) -> str:
        return "" if len(points) == self.points else f"points {first:,} of {self.points:,}, "

    def _close(self, chunk: Chunk[Ledger | Chances]) -> None:
        self.flags |= chunk.ledger.flags
        for entrant in self.entrants:
            entrant.tried += int(chunk.tried(entrant).sum())

    def _claimed(self, ledger: Ledger | Chances) -> Tensor:
        """(n,) the points whose radius comes from code that is not sepbench's."""
        claims = [entrant.source.number for entrant in self.provers.all if entrant.claimed]
        return torch.isin(ledger.proofs.prover, ledger.proofs.prover.new_tensor(claims))

    def _enter_base_errors(self, ledger: Ledger) -> None:
        if (errors := self.contestant.base_errors) is not None:
            rows, valid, _ = admit(ledger.moves, errors, math.inf)
            source = Finder(BASE_ERRORS, len(self.attacks), counts=bool(self.credited))
            ledger.submit(source, rows, valid, ledger.nearest.clone(), minimal=False)

    def _attack(self, chunk: Chunk[Ledger | Chances]) -> None:
        ledger = chunk.ledger
        sample = ledger.correct & (ledger.correct.cumsum(0) <= self.audit - self.audited)
        suspects = _suspects(ledger, ~sample, self._claimed(ledger), 0 if self.audited else self.audit // 2)
        audit = Audit(sample, chunk.mark("suspects", suspects))
        self.audited += int(sample.sum())
        whole = len(ledger.points) == self.points and not (self._claimed(ledger).any() or self.course.narrow)
        for attack in self.attacks:
            chunk.target.settled = whole and not _undecided(ledger).any()
            run_attack(attack, chunk, audit)
        if self.attacks and not self._ran:
            reasons = (f"{a.method.name}: {a.reason.removeprefix('not applicable: ')}" for a in self.attacks)
            raise NotApplicable("; ".join(reasons))

    def _doubt(self, chunk: Chunk[Ledger], first: int) -> None:
        """Raise the flags which say that the attacks may have missed errors at the undecided points."""
        ledger = chunk.ledger
        if self.contestant.unchecked_stand_in:
            self.flags.add("no-gradient-or-proof")
        if first or not self.course.audit:
            return
        self.flags.update(attack_flags(self._ran, ledger, chunk.target, self._probes))
        if self._claimed(ledger).any():  # A claimed certificate says nothing of the attacks' strength.
            sample = ledger.points[ledger.correct][: self._probes]
            self.flags.update(reach_flags(self._ran, chunk.target, sample, proved=False))

    def _so_far(self, ledger: Ledger) -> str:
        """The bracket at the ε where it is widest, or else the median of the points' own."""
        if self.course.narrow:
            widths = (ledger.nearest / ledger.proofs.lower)[ledger.correct & ledger.nearest.isfinite()]
            return f"upper/lower {float(widths.median()):.3g}" if widths.isfinite().any() else ""
        broken, proved = torch.stack([*self.decided, _counts(ledger)]).sum(0) / self.points
        level = int((broken + proved).argmin())
        return f"risk {100 * broken[level]:.1f}–{100 * (1 - proved[level]):.1f}% at ε={ledger.threat.eps[level]:.3g}"


def face_strong(
    cascade: Cascade,
    verifiers: Sequence[Bound],
    contestant: Contestant,
    points: Split,
    course: Course = USUAL,
    *,
    standalone: bool,
) -> Findings:
    """Raises `FalseCertificate`, and `Stateful` if asking for the certificate changed the classifier.

    A `standalone` adversary stands for all that is known, so it is credited with what the harness finds besides. A row
    of named attacks shows what those attacks find.
    """
    setting, grid = contestant.setting, contestant.setting.threat.eps
    attacks = [Entrant(method, Finder(method.name, i), method.name) for i, method in enumerate(attack_methods(cascade))]
    credited = []
    if contestant.base_errors is not None and standalone and not contestant.judge.random:
        step = Method(BASE_ERRORS, lambda *_: Evidence(), "attack", "black-box")
        credited = [Entrant(step, Finder(BASE_ERRORS, len(attacks)), BASE_ERRORS)]
    provers = Provers.of(contestant, verifiers, len(attacks) + len(credited), counts=standalone)
    audit = affordable(cascade.audit, setting) if standalone else cascade.audit
    contest = _Contest(
        contestant, attacks, credited, provers, course, audit * bool(attacks and course.audit), len(points)
    )
    draws = draws_for(len(points), setting) if contestant.judge.random else 0
    parts, kept = [], 0
    witnesses = mapped_zeros((len(points) * (len(grid) if draws else 1), setting.dimension))
    for rows in chunks(len(points), setting.dimension):
        part = contest.random(points[rows], rows.start, draws) if draws else contest.fixed(points[rows], rows.start)
        count = len(part["witness"])
        witnesses[kept : kept + count], kept = part.pop("witness").cpu(), kept + count
        parts.append(part)
        release()
    progress.describe(str)
    arrays = {name: torch.cat([part[name] for part in parts]) for name in parts[0]} | {
        "witness": witnesses[:kept],
        "y": points.y,
    }
    alpha = math.fsum(contest.alphas.values()) if contest.alphas else None
    correct = arrays["clean"] == points.y
    if alpha is None and provers.verifiers and contestant.model and not (grid[-1] and correct.any()):
        alpha = 0.0  # There was nothing to prove.
    if draws:
        arrays["errors"] = arrays["errors"].T.contiguous()
    elif alpha is None:
        del arrays["radius"], arrays["prover"]
    else:
        arrays["certified"] = certified(arrays["radius"], correct, grid, alpha)
    together = torch.stack([torch.cat(attack.alone) for attack in attacks if attack.alone] or [torch.zeros(0)]).amin(0)
    return Findings(
        arrays,
        tuple(attack.report(grid) for attack in (*attacks, *credited)),
        sample=contest.audited,
        together=tuple(int((together <= eps).sum()) for eps in grid),
        provers=tuple(prover.report(grid) for prover in provers.all),
        alpha=alpha,
        claimed=any(prover.claimed and prover.source.number in contest.alphas for prover in provers.all),
        draws=draws,
        flags=frozenset(contest.flags),
        continued=contest.continued,
    )


def _counts(ledger: Ledger) -> Tensor:
    """(2, levels) how many points are broken, and how many proved."""
    return torch.stack([(ledger.upper <= ledger.grid[:, None]).sum(1), ledger.proofs.certified.sum(1)])


def _undecided(ledger: Ledger | Chances) -> Tensor:
    """(n,) the points that are neither broken nor proved at some ε."""
    return torch.stack([ledger.undecided(level) for level in range(len(ledger.grid))]).any(0)


def _suspects(ledger: Ledger | Chances, among: Tensor, claimed: Tensor, count: int) -> Tensor:
    """(levels, n): certified points to attack, each at its largest certified level.

    They are all those whose certificate is only `claimed`, and the `count` with the most to prove: those whose
    certified ε is greatest in proportion to their distance from another class.
    """
    x, y, proved = ledger.points.x, ledger.points.y, ledger.proofs.certified
    top = proved.sum(0) - 1
    rows = (among & (top >= 0) & ~claimed).nonzero()[:, 0]
    others = ledger.points[:1024]
    if len(rows) and count:
        apart = torch.cdist((x[rows] - x[0]).double(), (others.x - x[0]).double())
        apart = apart.masked_fill(y[rows, None] == others.y, math.inf).amin(1)
        rows = rows[(ledger.grid[top[rows]] / apart).argsort(descending=True, stable=True)]
    rows = torch.cat([rows[:count], (among & (top >= 0) & claimed).nonzero()[:, 0]])
    suspects = torch.zeros_like(proved)
    suspects[top[rows], rows] = True
    return suspects
