"""Hashes of the files and folders that specs name, and of the code behind a plugin."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from sepbench.plugins.imports import Module, Roots, find, importable, imported_by, is_library
from sepbench.plugins.loading import PluginFile

_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")
"""How an ONNX file starts to name another that holds its weights. The group is the length of the name."""


def file_digest(path: Path) -> str:
    """A hash of the names and bytes of `files_behind(path)`. For a file that stands alone, its SHA-256."""
    if is_python(path):
        return PluginFile.read(path).digest
    files, folder = files_behind(path), path if path.is_dir() else path.parent
    if files == [path]:
        return bytes_digest(path)
    listing = [(file.relative_to(folder).as_posix(), bytes_digest(file)) for file in files]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def is_python(path: Path) -> bool:
    return path.suffix.lower() == ".py" and path.is_file()


def files_behind(path: Path) -> list[Path]:
    """A folder's files; or a file, with the modules that it imports or the weights that it keeps beside it."""
    if path.is_dir():
        return files_in(path)
    if path.suffix.lower() == ".onnx":
        data = path.read_bytes()
        names = {os.fsdecode(data[at.end() : at.end() + ord(at[1])]) for at in _ONNX_LOCATION.finditer(data)}
        inside = [Path(name) for name in sorted(names) if not Path(name).anchor and ".." not in Path(name).parts]
        return [path, *filter(Path.is_file, (path.parent / name for name in inside))]
    beside = PluginFile.read(path).beside if is_python(path) else ()
    return [path, *(module.path for module in beside if module.path.is_file())]


def bytes_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[Path]:
    """The files under `folder`, through links too, but for hidden ones and Python's caches."""
    found = []
    for place, folders, names in os.walk(folder, followlinks=True):
        above = {parent.resolve() for parent in (Path(place), *Path(place).parents)}
        folders[:] = [name for name in folders if _counts(name) and Path(place, name).resolve() not in above]
        found += [Path(place, name) for name in names if _counts(name) and Path(place, name).is_file()]
    return sorted(found, key=Path.as_posix)


def _counts(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__"


def modules_behind(name: str) -> list[Module]:
    """An installed plugin's module, and those that it imports from its own package or from one that can be edited."""
    roots = _editable(but_also=name.partition(".")[0])
    module = find(name, roots)
    return [module, *imported_by([module], roots, executed=False)] if module else []


def modules_away_from(file: PluginFile) -> list[Module]:
    """The modules that can be edited, and that `file` imports from elsewhere: by `PYTHONPATH`, for instance."""
    beside, roots = {module.name for module in file.beside}, _editable()
    starts = [Module(f"{file.package}.{file.path.stem}".lstrip("."), file.path, file.source), *file.beside]
    return imported_by(starts, lambda top: [] if top in beside else roots(top), executed=True)


def code_digest(modules: Iterable[Module]) -> str:
    return hashlib.sha256(ascii(sorted({(module.name, module.source) for module in modules})).encode()).hexdigest()


def _editable(but_also: str = "") -> Roots:
    """Keys cover the core in another way, and a library by no more than its version in the record."""

    @cache
    def roots(top: str) -> Sequence[Path]:
        followed = top == but_also or top.startswith("sepbench_") or not (top == "sepbench" or is_library(top))
        return importable(top) if followed else []

    return roots
