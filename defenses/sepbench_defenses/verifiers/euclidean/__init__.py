"""Bounds for networks that use the geometry of ℓ2, in which linear bounds alone prove little."""

import sepbench
from sepbench_defenses.verifiers.euclidean.stages import ball_bounds, lipschitz, semidefinite_bounds
from sepbench_defenses.verifiers.linear.network import SECOND


def methods(effort: float) -> list[sepbench.Method]:
    """Each is dearer and stronger than the one before."""
    return [
        sepbench.Method("lipschitz", lipschitz, "cheap proof", budget=effort * SECOND / 10),
        sepbench.Method("ball-bounds", ball_bounds, budget=effort * SECOND / 2),
        sepbench.Method("semidefinite", semidefinite_bounds, budget=effort * SECOND),
    ]
