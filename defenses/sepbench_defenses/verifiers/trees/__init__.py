"""Exact verification of decision trees, forests and boosted trees, in ℓ1, ℓ2 and ℓ∞."""

import sepbench
from sepbench_defenses.verifiers.trees.stage import tree_search

WORK = 1e8
"""For each point at `effort=1`: three seconds at most. Few points need a tenth of it."""


def methods(effort: float) -> list[sepbench.Method]:
    """The search runs before the attacks, since it finds errors faster than they can without gradients."""
    return [sepbench.Method("tree-search", tree_search, "cheap proof", budget=WORK * effort)]
