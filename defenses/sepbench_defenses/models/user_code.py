"""Runs a user's Python file. Only the file named in the spec is hashed into keys and sent to workers."""

import hashlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

import sepbench


def function_in(path: Path, name: str) -> Callable[..., Any]:
    """Execute the file at `path` as a fresh module, and return its callable `name`."""
    source = path.read_bytes()
    module = types.ModuleType(f"sepbench_model_{hashlib.sha256(source).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # No worker could import it by its name.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        own = [key for key, value in functions.items() if getattr(value, "__module__", None) == module.__name__]
        raise sepbench.InputError(f"{path.name} has no function {name!r}. {sepbench.suggest(name, own)}")
    return functions[name]
