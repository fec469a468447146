"""Finds plugins, in the `sepbench` entry-point group and in files, and looks them up by name."""

import traceback
from collections.abc import Callable, Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from sepbench.contracts.errors import InputError, suggest
from sepbench.plugins import declaring
from sepbench.plugins.declaring import Kind, Plugin
from sepbench.plugins.digests import code_digest, modules_away_from, modules_behind
from sepbench.plugins.loading import PluginFile
from sepbench.plugins.origin import is_built_in
from sepbench.plugins.specs import FOLDERS, Bound, Spec, bind, parameters


class Registry:
    """The installed plugins and those of `files`.

    A module that fails to load is listed in `broken`, and costs only its own plugins. A name declared twice
    is an error at once if a file declares it, and otherwise when it is used.
    """

    def __init__(
        self, files: Iterable[PluginFile | Path | str] = (), locate: Callable[[Path], Path] = Path.expanduser
    ) -> None:
        self._locate = locate
        installed, broken = _installed()
        self.broken = dict(broken)
        self._plugins = list(installed)
        self._files: dict[Plugin, PluginFile] = {}
        read = [file if isinstance(file, PluginFile) else PluginFile.read(file) for file in files]
        self.files = tuple({file.digest: file for file in read}.values())
        for file in self.files:
            try:
                found = _execute(file)
            except (Exception, SystemExit) as error:
                self.broken[file.path.name] = describe(error)
                continue
            for plugin in found:
                self._plugins.append(plugin)
                self._files[plugin] = file
                self.get(plugin.kind, plugin.name)

    def all(self, kind: Kind) -> list[Plugin]:
        return sorted((plugin for plugin in self._plugins if plugin.kind == kind), key=lambda p: p.name)

    def file_of(self, plugin: Plugin) -> PluginFile | None:
        """The file that declared `plugin`; None for an installed one."""
        return self._files.get(plugin)

    def origin(self, plugin: Plugin) -> str:
        file = self.file_of(plugin)
        return file.path.name if file else _package(plugin)

    def get(self, kind: Kind, name: str) -> Plugin:
        matches = [plugin for plugin in self.all(kind) if plugin.name == name]
        if len(matches) > 1:
            origins = " and ".join(self.origin(plugin) for plugin in matches)
            raise InputError(f"duplicate {kind} name {name!r}: it is declared in {origins}. Rename one.")
        if not matches:
            message = f"unknown {kind} {name!r}. {suggest(name, (plugin.name for plugin in self.all(kind)))}"
            suffixes = {suffix for plugin in self.all(kind) for suffix in plugin.suffixes}
            if FOLDERS in suffixes and not Path(name).suffix:
                message += " There is no folder of that name either."
            if (suffixes := suffixes - {FOLDERS}) and Path(name).suffix:
                message += f" A {kind} file must end in {', '.join(sorted(suffixes))}."
            raise InputError(message + "".join(f" {k} failed to load: {v}" for k, v in self.broken.items()))
        return matches[0]

    def find(self, kind: Kind, name: str) -> Plugin:
        """The plugin that reads files named like `name`, or the one called `name`, or the one that reads folders."""
        plugins = self.all(kind)
        readers = [plugin for plugin in plugins if name.lower().endswith(plugin.suffixes)]
        if not readers and all(plugin.name != name for plugin in plugins) and self._is_folder(name):
            readers = [plugin for plugin in plugins if FOLDERS in plugin.suffixes]
        return readers[0] if readers else self.get(kind, name)

    def _is_folder(self, name: str) -> bool:
        try:
            return bool(name) and self._locate(Path(name)).is_dir()
        except (InputError, OSError):
            return False

    def bind(self, kind: Kind, spec: Spec | str) -> Bound:
        """The plugin that `spec` names, with validated parameters."""
        spec = Spec.parse(spec) if isinstance(spec, str) else spec
        plugin = self.find(kind, spec.name)
        path = {} if spec.name == plugin.name else {"path": spec.name}
        return bind(plugin, path | spec.params, str(spec), self._locate)

    def source_digest(self, plugin: Plugin) -> str:
        """A hash of the code behind `plugin`: its module or file, and the local modules that this imports."""
        file = self.file_of(plugin)
        if file:
            return file.digest + code_digest(modules_away_from(file))
        return code_digest(module for name in _homes(plugin) for module in modules_behind(name))


def default_name(kind: Kind) -> str:
    """The defense, attack or verifier that runs where none is named. Another package cannot change it."""
    installed, broken = _installed()
    for plugin in installed:
        if plugin.kind == kind and plugin.default and is_built_in(plugin.factory):
            return plugin.name
    raise InputError(f"there is no default {kind}." + "".join(f" {k} failed to load: {v}" for k, v in broken.items()))


def attack_libraries() -> dict[str, set[str]]:
    """For each library that installed attacks come from, their names."""
    found: dict[str, set[str]] = {}
    for plugin in _installed()[0]:
        if plugin.library:
            found.setdefault(plugin.library, set()).add(plugin.name)
    return found


def describe(error: BaseException) -> str:
    """One line about an exception, with the place where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    place = (
        ""
        if isinstance(error, SyntaxError) or not frames
        else f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    )
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{place}"


def _homes(plugin: Plugin) -> set[str]:
    """The modules that define the factory, its wrappers and its check."""
    functions: list[Any] = [plugin.factory, plugin.check]
    for function in functions:
        functions += [function.__wrapped__] if hasattr(function, "__wrapped__") else []
    scopes = [getattr(function, "__globals__", {}).get("__name__") for function in functions]
    return {name for name in (plugin.factory.__module__, *scopes) if name and name.partition(".")[0] != "sepbench"}


def _package(plugin: Plugin) -> str:
    return plugin.factory.__module__.partition(".")[0]


@cache
def _installed() -> tuple[tuple[Plugin, ...], dict[str, str]]:
    packages, broken = set(), {}
    for entry in entry_points(group="sepbench"):
        before = len(declaring.declared)
        try:
            entry.load()
            for plugin in declaring.declared[before:]:
                parameters(plugin)
        except (Exception, SystemExit) as error:
            del declaring.declared[before:]
            broken[entry.module] = describe(error)
        else:
            packages.add(entry.module.partition(".")[0])
    return tuple(plugin for plugin in declaring.declared if _package(plugin) in packages), broken


@cache
def _execute(file: PluginFile) -> tuple[Plugin, ...]:
    before = len(declaring.declared)
    module = file.run(f"sepbench_plugin_{file.digest[:16]}")
    found = tuple(plugin for plugin in declaring.declared[before:] if module.__name__ in _homes(plugin))
    for plugin in found:
        parameters(plugin)
    return found
