"""Runs a user's Python file, which may import the modules beside it.

The file and those modules are read once, and run from these copies. So what runs is what was hashed, here or on a
worker elsewhere; an edit shows at the next reading; and two folders may each have a `utils.py`.
"""

import builtins
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from sepbench.contracts.errors import InputError
from sepbench.plugins.imports import Module, importable, imported_by, is_library


@dataclass(frozen=True)
class PluginFile:
    """The contents of a Python file and of the modules that it imports from beside it."""

    path: Path
    source: bytes
    beside: tuple[Module, ...] = ()
    package: str = ""
    """What its relative imports start from."""

    @classmethod
    def read(cls, path: Path | str) -> "PluginFile":
        try:
            file = Path(os.path.abspath(path))  # noqa: PTH100  Links stay: a file is beside its link.
            top = _outermost(file.parent)
            package = ".".join(file.parent.relative_to(top.parent).parts) if top else ""
            main = Module(f"{package}.{file.stem}".lstrip("."), file, file.read_bytes())
            beside = imported_by([main], partial(_roots, file, top), executed=True)
        except OSError as error:
            raise InputError(f"plugin {str(path)!r}: {error.strerror}.") from None
        return cls(file, main.source, tuple(beside), package)

    @cached_property
    def digest(self) -> str:
        """The file's own SHA-256 if it imports nothing from beside it."""
        # A file may be a module under two names, and one of them depends on the name of its folder.
        files = {each.path: each.source for each in self.beside if each.path.suffix == ".py"}
        others = [(Path(os.path.relpath(path, self.path.parent)).as_posix(), source) for path, source in files.items()]
        return hashlib.sha256(ascii([self.source, *sorted(others)]).encode() if others else self.source).hexdigest()

    def run(self, name: str) -> ModuleType:
        """Execute the file as a fresh module called `name`."""
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(self.path)
        with self.entered() as folder:
            if folder:
                module.__package__ = self.package
                vars(module)["__builtins__"] = folder.builtins
            exec(compile(self.source, self.path, "exec", dont_inherit=True), vars(module))
        return module

    @contextmanager
    def entered(self) -> Iterator["_Folder | None"]:
        """Make this file's modules the ones that their names stand for, in pickles too."""
        if not self.beside:
            yield None
            return
        folder = _folders.get(self.path.parent)
        if folder is None or any(folder.copies.get(each.name, each) != each for each in self.beside):
            folder = _folders[self.path.parent] = _Folder()
        folder.copies |= {each.name: each for each in self.beside}
        with folder.entered():
            yield folder


def run_file(path: Path) -> ModuleType:
    """Execute a Python file as a fresh module. It may import the modules beside it.

    If a plugin's `Path` parameter names the file, those modules are in the key, and travel to workers with it.
    """
    file = PluginFile.read(path)
    return file.run(f"sepbench_model_{file.digest[:16]}")


def _outermost(folder: Path) -> Path | None:
    """The folder of the top-level package that `folder` is in, or that it could be."""
    while (folder.parent / "__init__.py").is_file() and folder.name.isidentifier():
        folder = folder.parent
    taken = not folder.name.isidentifier() or _is_elsewhere(folder.name, folder.parent)
    return None if taken else folder


def _roots(file: Path, top: Path | None, name: str) -> list[Path]:
    """As for a script, a module beside `file` hides a library's; but not `file` itself, nor a plain folder."""
    here = file.parent / name
    if name in sys.stdlib_module_names or (name.startswith("sepbench") and importable(name)):
        return []
    if (here / "__init__.py").is_file() or (name != file.stem and here.with_suffix(".py").is_file()):
        return [file.parent]
    if top and name == top.name and not here.is_dir():
        return [top.parent]
    return [file.parent] if (here.is_dir() or name == file.stem) and not _is_elsewhere(name, file.parent) else []


def _is_elsewhere(name: str, folder: Path) -> bool:
    """Whether a library has the name, or a module in another folder. A plain folder there is no module."""
    others = [place / name for place in importable(name) if place != folder]
    return is_library(name) or any(not other.is_dir() or (other / "__init__.py").is_file() for other in others)


class _Folder:
    """The finder and the loader of one folder's copies, and the modules that it has made from them."""

    serves_copies = True

    def __init__(self) -> None:
        self.copies: dict[str, Module] = {}
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Its modules stay in `sys.modules` afterwards, except where they hid one that Python had imported."""
        if not sys.meta_path or sys.meta_path[0] is not self:
            for other in [finder for finder in sys.meta_path if isinstance(finder, _Folder)]:
                other._leave()
            sys.meta_path.insert(0, self)
        tops = {name.partition(".")[0] for name in self.copies}
        tops = {top for top in tops if top in sys.modules and sys.modules[top] is not self._modules.get(top)}
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if tops and name.partition(".")[0] in tops}
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            for name in [name for name in self._modules if name.partition(".")[0] in tops]:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)

    def _leave(self) -> None:
        sys.meta_path.remove(self)
        for name, module in self._modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and name.partition(".")[0] not in self.copies:
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self.entered():
            return builtins.__import__(name, globals, locals, fromlist, level)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        copy = self.copies.get(name)
        if copy is None or target is not None:
            return None
        spec = ModuleSpec(name, self, origin=str(copy.path))  # type: ignore[arg-type]
        spec.has_location = True
        spec.submodule_search_locations = None if copy.folder is None else [str(copy.folder)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, copy = module.__name__, self.copies[module.__name__]
        vars(module)["__builtins__"] = self.builtins
        self._modules[name] = module
        try:
            exec(compile(copy.source, copy.path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self._modules[name]
            raise


_folders: dict[Path, _Folder] = {}
