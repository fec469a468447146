"""Finds plugins, in the `sepbench` entry-point group and in files, and looks them up by name."""

import hashlib
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from sepbench.contracts.errors import InputError, suggest
from sepbench.plugins import declaring
from sepbench.plugins.declaring import Kind, Plugin
from sepbench.plugins.specs import FOLDERS, Bound, Spec, bind, parameters


@dataclass(frozen=True)
class PluginFile:
    """A plugin file's contents, so that workers and keys see the code that was checked."""

    path: Path
    source: bytes

    @classmethod
    def read(cls, path: Path | str) -> "PluginFile":
        try:
            return cls(Path(path).absolute(), Path(path).read_bytes())
        except OSError as error:
            raise InputError(f"plugin {str(path)!r}: {error.strerror}.") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()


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
        """A hash of the code behind `plugin`: its file, or its whole top-level package."""
        file = self.file_of(plugin)
        return file.digest if file else package_digest(_package(plugin))


def describe(error: BaseException) -> str:
    """One line about an exception, with the place where it was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    place = (
        ""
        if isinstance(error, SyntaxError) or not frames
        else f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    )
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{place}"


@cache
def package_digest(package: str, skip: tuple[str, ...] = ()) -> str:
    """A hash of an imported package's Python files, leaving out the top-level entries in `skip`."""
    module = sys.modules[package]
    folders = [Path(folder) for folder in getattr(module, "__path__", ())]
    paths = [p for f in folders for p in sorted(f.rglob("*.py")) if p.relative_to(f).parts[0] not in skip]
    digest = hashlib.sha256()
    for path in paths or [Path(str(module.__file__))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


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
    module = types.ModuleType(f"sepbench_plugin_{file.digest[:16]}")
    module.__file__ = str(file.path)
    sys.modules[module.__name__] = module
    before = len(declaring.declared)
    exec(compile(file.source, file.path, "exec", dont_inherit=True), module.__dict__)
    found = tuple(plugin for plugin in declaring.declared[before:] if plugin.factory.__module__ == module.__name__)
    for plugin in found:
        parameters(plugin)
    return found
