"""The nearest neighbour among training points that are pruned until the classes are separated."""

from sepbench_defenses.baselines.nearest import plugin

__all__ = ["plugin"]
