"""A row's proofs: quick bounds before the attacks, and searches after them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sepbench.plugins.registry import default_name
from sepbench.plugins.specs import Bound
from sepbench.scoring.certificates import own_certificate
from sepbench.scoring.contestant import Contestant, is_ours
from sepbench.scoring.ledger import Finder, Ledger
from sepbench.scoring.lineup import proof_methods
from sepbench.scoring.memory import Stateful
from sepbench.scoring.stages import Chunk, Entrant, run_proof


@dataclass(eq=False)
class Provers:
    """The defense's `own` certificate, if it has one, and the stages of the `verifiers`."""

    contestant: Contestant
    own: Entrant | None = None
    verifiers: list[Entrant] = field(default_factory=list)

    @classmethod
    def of(cls, contestant: Contestant, verifiers: Sequence[Bound], first: int, *, counts: bool) -> "Provers":
        """Numbered from `first`. The default verifier's counterexamples are in the row only if it `counts` them."""
        provers = cls(contestant)
        if not verifiers or contestant.judge.random or "stateful" in contestant.flags:
            return provers
        if certifier := contestant.certifier():
            method = own_certificate(contestant.defense.plugin.name, certifier, contestant.setting.threat)
            provers.own = Entrant(method, Finder(method.name, first), "it", claimed=not contestant.trusted)
        for verifier in verifiers:
            named = counts or verifier.label != default_name("verifier")
            for method in proof_methods(verifier, contestant.setting, contestant.seed):
                source = Finder(method.name, first + len(provers.all), named)
                provers.verifiers.append(Entrant(method, source, f"verifier {verifier.label!r}", not is_ours(verifier)))
        return provers

    @property
    def all(self) -> list[Entrant]:
        return [*filter(None, [self.own]), *self.verifiers]

    @property
    def bounds(self) -> list[Entrant]:
        return [entrant for entrant in self.verifiers if entrant.method.phase == "cheap proof"]

    @property
    def searches(self) -> list[Entrant]:
        return [entrant for entrant in self.verifiers if entrant.method.phase != "cheap proof"]

    def bound(self, chunk: Chunk[Ledger]) -> None:
        """Raises `Stateful` if the defense's answers change once its certificate has been shown the labels."""
        if self.own:
            run_proof(self.own, chunk, own=True)
            if self.contestant.watch and self.contestant.watch.changed():
                raise Stateful
        for entrant in self.bounds:
            run_proof(entrant, chunk)

    def search(self, chunk: Chunk[Ledger]) -> None:
        for entrant in self.searches:
            run_proof(entrant, chunk)
