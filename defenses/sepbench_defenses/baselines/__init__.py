"""The defenses that partition smoothing is compared with."""

from sepbench_defenses.baselines import undefended

__all__ = ["undefended"]
