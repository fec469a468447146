"""Robust training is a defense too. A base model that had it is named for it, and not "undefended"."""

from functools import cache

from sepbench.contracts.errors import InputError
from sepbench.plugins.registry import Registry, default_name


@cache
def training_of(defense: str, model: str) -> tuple[str, str] | None:
    """A name and a description, if the row is an installed model alone and its plugin says that it is robust."""
    if defense != default_name("defense"):
        return None
    try:
        bound = Registry().bind("model", model)
    except InputError:
        return None
    return bound.plugin.robust(**bound.values) if bound.plugin.robust else None


def title_of(defense: str, label: str, model: str) -> str:
    """What a row is called: its training, or else its defense's spec."""
    training = training_of(defense, model)
    return training[0] if training else label
