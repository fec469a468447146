"""Partition smoothing (Głuch and Urbanke 2020): three random partitions, and two ways to vote in their cells."""

from sepbench_defenses.partition import defenses

__all__ = ["defenses"]
