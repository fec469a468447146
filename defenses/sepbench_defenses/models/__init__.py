"""Base models."""

from sepbench_defenses.models import brittle, ensembles, networks, own, users

__all__ = ["brittle", "ensembles", "networks", "own", "users"]
