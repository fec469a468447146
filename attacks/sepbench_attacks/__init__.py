"""Built-in attacks. Importing a module registers its plugins; `strong` imports every attack of its cascade."""

from sepbench_attacks import oblivious, strong

__all__ = ["oblivious", "strong"]
