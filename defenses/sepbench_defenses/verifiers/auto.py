"""The default verifier: every method that this package has, cheap ones first."""

from collections.abc import Sequence
from functools import partial

import sepbench
from sepbench_defenses.verifiers import estimators, euclidean, networks, trees
from sepbench_defenses.verifiers.proofs import network_proofs
from sepbench_verifiers.methods.work import SECOND


@sepbench.verifier("auto", default=True)
def auto(setting: sepbench.Setting, *, effort: sepbench.Positive = 1.0) -> Sequence[sepbench.Method]:
    """Proves what it can about a network, trees or a linear model. `effort` scales the work for each point."""
    search = partial(sepbench.Method, budget=effort * SECOND, pointwise=True, aware=True)
    bound = partial(search, phase="cheap proof", budget=effort * SECOND / 4)
    lipschitz, balls, semidefinite = euclidean.methods(effort)
    return [
        lipschitz,
        bound("intervals", networks.intervals),
        bound("linear-bounds", networks.linear_bounds),
        *estimators.methods(effort),
        *trees.methods(effort),
        balls,
        search("branch-and-bound", networks.branch_and_bound, proofs=network_proofs),
        semidefinite,
        search("mixed-integer", networks.mixed_integer),
    ]
