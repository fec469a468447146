"""Built-in attacks. Importing a module registers its plugins."""

from sepbench_attacks import strong

__all__ = ["strong"]
