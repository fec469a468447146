"""Verification of fitted estimators that are linear, alone or behind affine steps."""

import sepbench
from sepbench_defenses.verifiers.estimators.linear import nearest_boundary


def methods(effort: float) -> list[sepbench.Method]:
    """The answer has a closed form, so `effort` changes nothing."""
    return [sepbench.Method("linear-estimator", nearest_boundary, "cheap proof")]
