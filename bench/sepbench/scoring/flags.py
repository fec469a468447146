"""What each flag on a row means."""

MEANINGS = {
    "zero-gradients": "The loss has no gradient at most points, so gradient attacks had nothing to follow.",
    "black-box-beats-white-box": "Attacks that see only labels broke more points than those with full access.",
    "unbounded-attack-fails": "An attack allowed to go anywhere still failed on some points, so it is being misled.",
    "undeclared-randomness": "The same input got different answers, so each is the most frequent of nine.",
    "batch-dependent": "An input's answer depends on the other inputs in its batch.",
    "certificate-broken": "A probabilistic certificate was refuted and withdrawn, as is expected at rate α.",
    "overstep": "This attack proposed inputs beyond ε or outside the box. They were ignored.",
    "over-budget": "This attack ran out of queries before it answered.",
    "witness-lost": "A witness did not hold when asked again in another batch, and was withdrawn.",
    "timing-contended": "Another job was running while queries were timed.",
}
