"""Smoothing weighted by the data, which Appendix A of the paper defeats."""

from sepbench_defenses.baselines.kernel import plugin

__all__ = ["plugin"]
