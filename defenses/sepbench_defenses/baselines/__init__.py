"""The defenses that partition smoothing is compared with."""

from sepbench_defenses.baselines import gaussian, kernel, nearest, undefended

__all__ = ["gaussian", "kernel", "nearest", "undefended"]
