"""The label-aware protocol: one fixed classifier faces cheap proofs, attacks and dear proofs, a chunk at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sepbench.contracts.adversary import Cascade
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.stage import Evidence, Method
from sepbench.contracts.target import Target
from sepbench.contracts.task import Split
from sepbench.host.mapped import mapped_zeros, release
from sepbench.plugins.registry import default_name
from sepbench.plugins.specs import Bound
from sepbench.scoring.candidates import admit
from sepbench.scoring.certificates import certified, own_certificate
from sepbench.scoring.chances import Chances, draws_for
from sepbench.scoring.contestant import Contestant, is_ours
from sepbench.scoring.diagnostics import PROBES
from sepbench.scoring.doubts import attack_flags, reach_flags
from sepbench.scoring.findings import Findings
from sepbench.scoring.ledger import Finder, Ledger
from sepbench.scoring.lineup import attack_methods, proof_methods
from sepbench.scoring.memory import Stateful
from sepbench.scoring.stages import Audit, Entrant, run_attack, run_proof
from sepbench.scoring.work import affordable, chunks

AMBUSH = "ambush"
"""The step that stands for the base model's errors, which an outside defense is asked before the clean points."""


@dataclass(eq=False)
class Provers:
    """A row's proofs: the defense's `own`, if it has one, and the verifiers'."""

    own: Entrant | None = None
    verifiers: list[Entrant] = field(default_factory=list)

    @classmethod
    def of(
        cls, contestant: Contestant, verifiers: Sequence[Bound], first: int, *, counts: bool, fresh_noise: bool = True
    ) -> "Provers":
        """Numbered from `first`. The default verifier's counterexamples are in the row only if it `counts` them."""
        provers, defense = cls(), contestant.defense
        if not verifiers or contestant.judge.random or "stateful" in contestant.flags:
            return provers
        if certifier := contestant.certifier(fresh_noise=fresh_noise):
            method = own_certificate(defense.plugin.name, certifier, contestant.setting.threat)
            provers.own = Entrant(method, Finder(method.name, first), "it", claimed=not contestant.trusted)
        for verifier in verifiers:
            outside, author = not is_ours(verifier), f"verifier {verifier.label!r}"
            for method in proof_methods(verifier, contestant.setting, contestant.seed):
                source = Finder(
                    method.name, first + len(provers.all), counts or verifier.label != default_name("verifier")
                )
                provers.verifiers.append(Entrant(method, source, author, claimed=outside))
        return provers

    @property
    def all(self) -> list[Entrant]:
        return [*filter(None, [self.own]), *self.verifiers]

    def cheap(self, contestant: Contestant, ledger: Ledger, target: Target) -> None:
        if self.own:
            run_proof(self.own, ledger, target, contestant.seed, own=True)
            if contestant.watch and contestant.watch.changed():
                raise Stateful
        self._phase("cheap proof", contestant, ledger, target)

    def dear(self, contestant: Contestant, ledger: Ledger, target: Target) -> None:
        self._phase("dear proof", contestant, ledger, target)

    def _phase(self, phase: str, contestant: Contestant, ledger: Ledger, target: Target) -> None:
        for entrant in self.verifiers:
            if entrant.method.phase == phase:
                run_proof(entrant, ledger, target, contestant.seed)


@dataclass(eq=False)
class _Contest:
    contestant: Contestant
    attacks: list[Entrant]
    provers: Provers
    standalone: bool
    audit: int
    points: int
    flags: set[str] = field(default_factory=set)
    alphas: dict[int, float] = field(default_factory=dict)
    audited: int = 0

    def fixed(self, points: Split, first: int) -> dict[str, Tensor]:
        who, setting = self.contestant, self.contestant.setting
        ledger = Ledger(who.judge, points, setting.threat, setting.box, first)
        target = who.target(Split(points.x.clone(), points.y.clone()))
        self.provers.cheap(who, ledger, target)
        self._attack(ledger, target)
        if self.standalone and not first:
            self._enter_ambush(ledger)
        for _ in range(2):  # The second time only for witnesses that began far too deep.
            ledger.tighten(Finder("bisection", 0))
        self.provers.dear(who, ledger, target)
        if not (self.standalone or first):
            self._enter_ambush(ledger)
        undecided = _undecided(ledger)
        if undecided.any() and not first:
            self.flags.update(attack_flags(self._ran, ledger, target, self._probes))
            if self._claimed(ledger).any():  # A claim does not vouch for the attacks.
                self.flags.update(reach_flags(self._ran, target, points[ledger.correct][: self._probes], proved=False))
        if undecided.any() and who.unchecked_stand_in:
            self.flags.add("no-gradient-or-proof")
        arrays = ledger.close()
        if who.watch:
            held = (ledger.refused != points.x).any(1).nonzero()[: max(2, affordable(8 * PROBES, setting)), 0]
            if who.watch.changed() or who.watch.differs_from_a_copy(ledger.refused[held]):
                self.flags.add("stateful")
        self.flags |= ledger.flags
        self.alphas |= {number: max(a, self.alphas.get(number, 0.0)) for number, a in ledger.proofs.alphas.items()}
        return arrays

    def random(self, points: Split, first: int, draws: int) -> dict[str, Tensor]:
        who = self.contestant
        ledger = Chances(who.judge, points, who.setting, first, draws, who.seed)
        target = who.target(Split(points.x.clone(), points.y.clone()))
        self._attack(ledger, target)
        if not first:
            self.flags.update(reach_flags(self._ran, target, points[: self._probes], proved=False))
        self.flags |= ledger.flags
        return ledger.close()

    @property
    def _ran(self) -> list[Entrant]:
        return [attack for attack in self.attacks if not attack.declined]

    @property
    def _probes(self) -> int:
        return max(1, affordable(PROBES, self.contestant.setting))

    def _claimed(self, ledger: Ledger | Chances) -> Tensor:
        """(n,) the points whose radius is on an outsider's word."""
        claims = [entrant.source.number for entrant in self.provers.all if entrant.claimed]
        return torch.isin(ledger.proofs.prover, ledger.proofs.prover.new_tensor(claims))

    def _enter_ambush(self, ledger: Ledger) -> None:
        if self.contestant.ambush is not None:
            rows, valid, _ = admit(ledger.moves, self.contestant.ambush, math.inf)
            source = Finder(AMBUSH, len(self.attacks), counts=self.standalone)
            ledger.submit(source, rows, valid, ledger.nearest.clone(), minimal=False)

    def _attack(self, ledger: Ledger | Chances, target: Target) -> None:
        sample = ledger.correct & (ledger.correct.cumsum(0) <= self.audit - self.audited)
        audit = Audit(sample, _suspects(ledger, ~sample, self._claimed(ledger), 0 if self.audited else self.audit // 2))
        self.audited += int(sample.sum())
        whole = len(ledger.points) == self.points and not self._claimed(ledger).any()
        for attack in self.attacks:
            target.settled = whole and not _undecided(ledger).any()
            run_attack(attack, ledger, target, audit, self.contestant.seed)
        if not self._ran:
            reasons = (f"{a.method.name}: {a.reason.removeprefix('not applicable: ')}" for a in self.attacks)
            raise NotApplicable("; ".join(reasons))


def face_strong(
    cascade: Cascade, verifiers: Sequence[Bound], contestant: Contestant, points: Split, *, standalone: bool
) -> Findings:
    """Raises `FalseCertificate`, and `Stateful` if asking for the certificate changed the classifier.

    A `standalone` adversary stands for all that is known, so it is credited with what the harness finds besides. A row
    of named attacks shows what those attacks find.
    """
    setting, grid = contestant.setting, contestant.setting.threat.eps
    attacks = [Entrant(method, Finder(method.name, i), method.name) for i, method in enumerate(attack_methods(cascade))]
    ambush = [] if contestant.ambush is None or not standalone or contestant.judge.random else [_ambush(len(attacks))]
    provers = Provers.of(contestant, verifiers, len(attacks) + len(ambush), counts=standalone)
    audit = affordable(cascade.audit, setting) if standalone else cascade.audit
    contest = _Contest(contestant, attacks, provers, standalone, audit, len(points))
    draws = draws_for(len(points), setting) if contestant.judge.random else 0
    parts, kept = [], 0
    witnesses = mapped_zeros((len(points) * (len(grid) if draws else 1), setting.dimension))
    for rows in chunks(len(points), setting.dimension):
        for entrant in (*attacks, *provers.all):
            entrant.place = "" if rows == slice(0, len(points)) else f"points {rows.start:,} of {len(points):,}, "
        part = contest.random(points[rows], rows.start, draws) if draws else contest.fixed(points[rows], rows.start)
        count = len(part["witness"])
        witnesses[kept : kept + count], kept = part.pop("witness").cpu(), kept + count
        parts.append(part)
        release()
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
    together = torch.stack([torch.cat(attack.alone) for attack in attacks]).amin(0)
    return Findings(
        arrays,
        tuple(attack.report(grid) for attack in (*attacks, *ambush)),
        sample=contest.audited,
        together=tuple(int((together <= eps).sum()) for eps in grid),
        provers=tuple(prover.report(grid) for prover in provers.all),
        alpha=alpha,
        claimed=any(prover.claimed and prover.source.number in contest.alphas for prover in provers.all),
        draws=draws,
        flags=frozenset(contest.flags),
    )


def _ambush(number: int) -> Entrant:
    return Entrant(Method(AMBUSH, lambda *_: Evidence(), "attack", "black-box"), Finder(AMBUSH, number), AMBUSH)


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
