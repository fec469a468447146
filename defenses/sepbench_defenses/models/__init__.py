"""Base models."""

from sepbench_defenses.models import brittle, networks, own, users

__all__ = ["brittle", "networks", "own", "users"]
