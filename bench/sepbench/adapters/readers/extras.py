"""Imports the libraries that only some models need."""

from importlib import import_module
from typing import Any

from sepbench.contracts.errors import InputError


def extra(module: str, install: str) -> Any:
    """The module, or an `InputError` with the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"this model needs {error.name or module}. Install it: pip install {install}") from None
