"""Base models."""

from sepbench_defenses.models import brittle, networks, own

__all__ = ["brittle", "networks", "own"]
