"""Which rows a request makes, and the columns that name each."""

from collections.abc import Iterator, Sequence

from sepbench.contracts.geometry import Rejection, norm_name
from sepbench.plugins.specs import Bound, format_params
from sepbench.results.header import Identity


def adversaries(attacks: Sequence[Bound]) -> Iterator[list[Bound]]:
    """The attacks of each row: a standalone one alone, and all the others together. No attack makes one row."""
    if not attacks:
        yield []
    distinct = {attack.label: attack for attack in attacks}.values()
    yield from ([attack] for attack in distinct if attack.plugin.standalone)
    if rest := [attack for attack in distinct if not attack.plugin.standalone]:
        yield rest


def identify(
    dataset: str,
    model: str,
    defense: Bound,
    attacks: Sequence[Bound],
    norm: float,
    seed: int,
    verifiers: Sequence[Bound] = (),
    rejection: Rejection = "error",
    threat: str = "",
) -> Identity:
    oblivious = any(attack.plugin.oblivious for attack in attacks)
    # An oblivious row is meaningless without its k. Elsewhere, defaults would only be noise.
    params = [
        format_params({key: value for key, value in attack.values.items() if value != "auto"})
        if oblivious
        else attack.label.partition(":")[2]
        for attack in attacks
    ]
    return Identity(
        dataset=dataset,
        model=model,
        defense=defense.plugin.name,
        params=defense.params,
        label=defense.label,
        adversary="+".join(attack.plugin.name for attack in attacks) or "none",
        adversary_params=";".join(params) if any(params) else "",
        oblivious=oblivious,
        norm=norm_name(norm),
        seed=seed,
        verifier="+".join(verifier.label for verifier in verifiers) or "none",
        rejection=rejection,
        threat=threat,
    )


def version_of(attacks: Sequence[Bound]) -> str:
    """The versions that a row's attacks declare."""
    return "+".join(attack.plugin.version for attack in attacks if attack.plugin.version)
