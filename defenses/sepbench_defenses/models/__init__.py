"""Base models."""

from sepbench_defenses.models import brittle, ensembles, lipschitz, networks, own, stepped, users

__all__ = ["brittle", "ensembles", "lipschitz", "networks", "own", "stepped", "users"]
