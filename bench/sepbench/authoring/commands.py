"""The bodies of `sepbench check` and `sepbench list`."""

import typing
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from sepbench.authoring.checks import run_checks
from sepbench.host.plain import plain
from sepbench.plugins.declaring import KINDS, Plugin
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Parameter, format_value, parameters

_OUTCOME_STYLES = {"passed": "green", "failed": "bold red", "skipped": "dim"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def check_command(target: str, plugin_files: Iterable[Path], console: Console, *, dataset: str | None = None) -> int:
    """Print each check as it ends. Returns 0, 1 if one failed, or 2 if a plugin could not be tried at all."""
    counts, plugin, untried = Counter[str](), None, False
    for result in run_checks(target, plugin_files, dataset=dataset):
        if result.plugin != plugin:
            plugin = result.plugin
            console.print(Text(plain(plugin), style="bold"))
        counts[result.outcome] += 1
        untried |= result.outcome == "skipped" and result.name in ("builds", "shapes")
        line = Text.assemble((f"  {result.outcome:8}", _OUTCOME_STYLES[result.outcome]), result.name)
        console.print(line + (f": {plain(result.detail)}" if result.detail else ""), soft_wrap=True)
    console.print(Text(", ".join(f"{counts[outcome]} {outcome}" for outcome in _OUTCOME_STYLES)))
    if untried:
        console.print(Text("A plugin did not apply to the task it was tried on, so it is unchecked."), soft_wrap=True)
    return 1 if counts["failed"] else 2 if untried else 0


def list_command(plugin_files: Iterable[Path], console: Console) -> None:
    """Print every plugin with its parameters, the built-in suites, and whatever failed to load."""
    from sepbench.suites import builtin_suites

    registry = Registry(plugin_files)
    for kind in KINDS:
        console.print(Text(f"{kind}s", style="bold underline"))
        for plugin in registry.all(kind):
            _print_plugin(plugin, registry.origin(plugin), console)
        console.print()
    console.print(Text("suites", style="bold underline"))
    for name, description in builtin_suites().items():
        console.print(Padding(Text.assemble((name, "bold cyan"), f"  {description}"), (0, 0, 0, 2), expand=False))
    if registry.broken:
        console.print(Text("\nfailed to load", style="bold underline red"))
    for name, error in registry.broken.items():
        console.print(Text(f"  {plain(name)}: {plain(error)}"), soft_wrap=True)


def _print_plugin(plugin: Plugin, origin: str, console: Console) -> None:
    files = f", for files ending in {' '.join(plugin.suffixes)}" if plugin.suffixes else ""
    console.print(Text.assemble("  ", (plain(plugin.name), "bold cyan"), (f"  {plain(origin + files)}", "dim")))
    if plugin.description:
        console.print(Padding(Text(plain(plugin.description)), (0, 0, 0, 4), expand=False))
    grid = Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold", min_width=20)
    grid.add_column(overflow="fold", style="dim")
    for parameter in parameters(plugin).values():
        grid.add_row(Text(plain(_default(parameter))), Text(plain(_type(parameter.annotation))))
    if grid.rows:
        console.print(Padding(grid, (0, 0, 0, 6), expand=False))


def _default(parameter: Parameter) -> str:
    return (
        f"{parameter.name} (required)" if parameter.required else f"{parameter.name}={format_value(parameter.default)}"
    )


def _type(annotation: Any) -> str:
    """An annotation in the words of a spec: `float > 0 | auto`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        rules = [rule for note in arguments[1:] for rule in getattr(note, "metadata", [note])]
        bounds = [f"{sign} {getattr(r, key)}" for r in rules for key, sign in _BOUNDS.items() if hasattr(r, key)]
        notes = [rule for rule in rules if isinstance(rule, str)]
        return notes[0] if notes else f"{_type(arguments[0])} {', '.join(bounds)}".strip()
    if origin is typing.Literal:
        return " | ".join(map(format_value, arguments))
    if origin in (typing.Union, type(int | None)):
        return " | ".join(map(_type, arguments))
    if origin in (tuple, list) and arguments:
        return f"{_type(arguments[0])}, several joined by +"
    names = {type(None): "none", Path: "file", str: "text", bool: "true | false"}
    return names.get(annotation) or str(getattr(annotation, "__name__", annotation))
