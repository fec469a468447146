"""Tells sepbench's own plugins, whose certificates its tests check, from anyone else's."""

from functools import cache
from importlib.metadata import distribution


def is_built_in(factory: object) -> bool:
    """Whether `factory` comes from a package that sepbench itself installs."""
    return str(getattr(factory, "__module__", "")).partition(".")[0] in _own_packages()


@cache
def _own_packages() -> frozenset[str]:
    entries = distribution("sepbench").entry_points.select(group="sepbench")
    return frozenset(entry.module.partition(".")[0] for entry in entries)
