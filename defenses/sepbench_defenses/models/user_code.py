"""Finds the model in a user's Python file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

import sepbench


def callable_in(path: Path, name: str | None) -> tuple[str, Any]:
    """What the file calls `name`. With no name: `build`, or else the only class of torch module that it defines."""
    with failing(f"{path.name} failed to load."):
        module = sepbench.run_file(path)
    cloudpickle.register_pickle_by_value(module)  # No worker could import it by its name.
    usable = {key: value for key, value in vars(module).items() if callable(value) or hasattr(value, "predict")}
    own = [key for key, value in usable.items() if getattr(value, "__module__", None) == module.__name__]
    networks = [key for key in own if isinstance(usable[key], type) and issubclass(usable[key], nn.Module)]
    if name is None and "build" not in usable:
        if len(networks) != 1:
            choices = f" It has {', '.join(own[:8])}." if own else ""
            raise sepbench.InputError(f"{path.name} has no function 'build'. Name another with factory=.{choices}")
        name = networks[0]
    name = name or "build"
    if name not in usable:
        raise sepbench.InputError(f"{path.name} has no function {name!r}. {sepbench.suggest(name, own)}")
    return name, usable[name]


@contextmanager
def failing(complaint: str) -> Iterator[None]:
    """Whatever the user's code raises is a fault of the request."""
    try:
        yield
    except (sepbench.InputError, sepbench.NotApplicable):
        raise
    except (Exception, SystemExit) as error:
        reason = " ".join(str(error).split())[:300]
        raise sepbench.InputError(f"{complaint} {type(error).__name__}: {reason}") from error
