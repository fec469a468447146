"""What a program can be written against: public names, their arguments, commands' flags and plugins' parameters.

Run this file on a release to store its interface.
"""

import inspect
import json

import typer

import sepbench
from sepbench.cli.app import app


def _arguments(function):
    """Each argument as `name`, `name=` where it has a default, and with `*` before it where it needs its keyword."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "*" * (each.kind == each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("sepbench")]
    names = {name for base in ours for name in (*vars(base), *vars(base).get("__annotations__", ()))}
    return sorted(name for name in names if not name.startswith("_"))


def interface():
    found = {}
    for name in sepbench.__all__:
        value = getattr(sepbench, name)
        ours = getattr(value, "__module__", "").startswith("sepbench")
        found[name] = _arguments(value) if ours and (inspect.isclass(value) or inspect.isfunction(value)) else []
        for member in _members(value) if ours and inspect.isclass(value) else ():
            method = getattr(value, member, None)
            found[f"{name}.{member}"] = _arguments(method) if inspect.isroutine(method) else []
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"sepbench {name} {flag}": [] for each in command.params for flag in each.opts if flag[0] == "-"}
    registry = sepbench.Registry()
    for kind in ("attack", "dataset", "defense", "model"):
        for plugin in registry.all(kind):
            found[f"{kind} {plugin.name}"] = [each for each in _arguments(plugin.factory) if each[0] == "*"]
    return found


if __name__ == "__main__":
    lines = (f"  {json.dumps(name)}: {json.dumps(arguments)}" for name, arguments in sorted(interface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
