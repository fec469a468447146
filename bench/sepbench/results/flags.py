"""What each flag on a row means, and what it costs the row."""

from collections.abc import Iterable

MOST_ALPHA = 0.001
"""A certificate that is false more often than this does not rank."""

_ABOUT_THE_ATTACK = {
    "no-gradient-or-proof": "No proof and no gradient of the defense reached this row, so its risk may be far higher.",
    "zero-gradients": "The scores have no gradient at most points, and none was recovered.",
    "black-box-beats-white-box": "Attacks that see only labels broke more points than those with full access.",
    "unbounded-attack-fails": "An attack allowed to go anywhere still failed on some points, so it is being misled.",
    "witness-lost": "A witness did not hold when asked again in another batch, and was withdrawn.",
    "abstention-hides-errors": "The defense abstained near points that are neither broken nor certified.",
}
_AGAINST_PROOF = {
    "undeclared-randomness": "The same input got different answers, so the rates are mean errors over fresh draws.",
    "batch-dependent": "An input's answer depends on the other inputs in its batch.",
    "stateful": "Answers depend on what the defense was asked or shown before, so they describe no one classifier.",
    "read-test-points": "The defense loaded the dataset for itself, test points included.",
    "false-certificate": "An error was found inside a deterministic certificate, so all of it is void.",
    "certificate-broken": "A certificate was refuted at some point, and withdrawn there. That is expected at rate α.",
    "weak-certificate": f"The certificate may be false with a chance above {MOST_ALPHA:g} at each point.",
    "rejects-noise": "The detector rejects most slightly changed inputs, so attacks search blind.",
}
MEANINGS = {
    **_ABOUT_THE_ATTACK,
    **_AGAINST_PROOF,
    "black-box": "The model could not be differentiated or read, so only attacks that need its answers alone ran.",
    "translation-disagrees": "Our translation of the model to torch disagrees with it, and so proves nothing.",
    "nan-scores": "The model's scores were NaN on some inputs, which counted as no answer.",
    "overstep": "This attack proposed inputs beyond ε or outside the box. They were ignored.",
    "over-budget": "This attack ran out of queries before it answered.",
    "timing-contended": "Another job was running while queries were timed.",
}

ABOUT_THE_ATTACK = frozenset(_ABOUT_THE_ATTACK)
"""Flags that doubt the attack's strength. They do not apply where a certificate meets the attack."""
AGAINST_PROOF = frozenset(_AGAINST_PROOF)
"""Flags that cost a row both of its ranks."""
HARMLESS = frozenset({"timing-contended"})
"""Any other flag costs a row its rank by attack, unless a proof has closed its bracket."""


def of_row(raised: Iterable[str], alpha: float | None, *, exact: bool, hidden: bool) -> list[str]:
    """The flags of one ε: those `raised` on the job, and those that follow from its numbers."""
    derived = {"weak-certificate": (alpha or 0) > MOST_ALPHA, "abstention-hides-errors": hidden}
    flags = {*raised, *(flag for flag, holds in derived.items() if holds)}
    return sorted(flags - ABOUT_THE_ATTACK if exact else flags)
