"""Randomized smoothing with Gaussian noise (Cohen, Rosenfeld and Kolter 2019)."""

from sepbench_defenses.baselines.gaussian import plugin

__all__ = ["plugin"]
