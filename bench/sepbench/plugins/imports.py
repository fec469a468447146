"""Finds the modules that a source file imports, by reading it. No code is run."""

import ast
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path
from typing import TypeAlias

Roots: TypeAlias = Callable[[str], Sequence[Path]]
"""From a top-level name to the folders in which to look for it. With none, its imports are not followed."""


@dataclass(frozen=True)
class Module:
    """`path` is its file, or the folder of a package that has no `__init__.py`."""

    name: str
    path: Path
    source: bytes

    @property
    def folder(self) -> Path | None:
        """Where its submodules are, if it is a package."""
        if self.path.suffix != ".py":
            return self.path
        return self.path.parent if self.path.name == "__init__.py" else None

    @property
    def package(self) -> str:
        return self.name if self.folder else self.name.rpartition(".")[0]


def imported_by(starts: Iterable[Module], roots: Roots, *, executed: bool) -> list[Module]:
    """The modules that `starts` import at any depth, inside functions too, sorted by name.

    To import `a.b`, Python executes `a` first. That counts only if `executed`, or if a name is taken from `a`.
    """
    found: dict[str, Module] = {}
    pending = list(starts)
    for module in pending:
        for name in _names(module, roots):
            chain = _chain(name, roots)
            for each in chain if executed else chain[-1:]:
                if found.setdefault(each.name, each) is each:
                    pending.append(each)
    return [found[name] for name in sorted(found)]


def find(name: str, roots: Roots) -> Module | None:
    return next((module for module in _chain(name, roots) if module.name == name), None)


def importable(top: str) -> list[Path]:
    """The folders in which Python itself would find the top-level module `top`."""
    for finder in sys.meta_path:
        spec: ModuleSpec | None = None if getattr(finder, "serves_copies", False) else finder.find_spec(top, None)
        if spec is not None:
            places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
            return [Path(place).absolute().parent for place in places]
    return []


def is_library(top: str) -> bool:
    """Whether `top` is Python's own, or was installed as a copy that nobody edits."""
    shelves = [*site.getsitepackages(), site.getusersitepackages()]
    return top in sys.stdlib_module_names or any(
        folder.name in ("site-packages", "dist-packages") or any(map(folder.is_relative_to, shelves))
        for folder in importable(top)
    )


def _chain(name: str, roots: Roots) -> list[Module]:
    """The modules `a`, `a.b`, `a.b.c` of a dotted name, as far as they exist."""
    parts, chain = name.split("."), list[Module]()
    folders = roots(parts[0]) if parts[0] else []
    for depth, part in enumerate(parts, 1):
        files = [path for folder in folders for path in (folder / part / "__init__.py", folder / f"{part}.py")]
        bare = [folder / part for folder in folders if (folder / part).is_dir()]
        if file := next(filter(Path.is_file, files), None):
            chain.append(Module(".".join(parts[:depth]), file, file.read_bytes()))
            folders = [file.parent] if file.name == "__init__.py" else []
        elif bare:
            chain.append(Module(".".join(parts[:depth]), bare[0], b""))
            folders = bare
        else:
            break
    return chain


def _names(module: Module, roots: Roots) -> Iterator[str]:
    """The absolute names that `module` may import. Some are not modules, but names inside one."""
    for written in _written(module.source):
        try:
            name = resolve_name(written, module.package)
        except ImportError:
            continue
        if not name.endswith("*"):
            yield name
        elif not (package := name.rpartition(".")[0]):
            yield from (*_modules_in(module.path.parent, ""), *_modules_in(module.path.parent, module.package))
        elif found := find(package, roots):
            yield from [package, *(_modules_in(found.folder, package) if found.folder else ())]


def _modules_in(folder: Path, package: str) -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        name = f"{package}.{path.stem}".lstrip(".")
        if path.stem.isidentifier() and path.suffix == ".py" and path.stem != "__init__":
            yield name
        elif path.name.isidentifier() and (path / "__init__.py").is_file():
            yield from [name, *_modules_in(path, name)]


@lru_cache(1024)
def _written(source: bytes) -> tuple[str, ...]:
    """The names in `source`'s imports. `a.*` is any module in `a`, and `*` any beside the file."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ()  # Running the file says what is wrong with it.
    names = []
    computes = b"import_module" in source or b"__import__" in source
    for node in ast.walk(tree) if computes else _statements(tree):
        if isinstance(node, ast.Import):
            # `import a.b` binds `a`, and so reaches all that `a` defines.
            names += [alias.name for alias in node.names]
            names += [alias.name.partition(".")[0] for alias in node.names if not alias.asname]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names.append(_computed(node.args[0]) if node.args else "*")
    return tuple(dict.fromkeys(names))


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield child
            yield from _statements(child)


def _computed(name: ast.expr) -> str:
    """What `import_module(name)` may import, going by the text that `name` starts with."""
    if isinstance(name, ast.Constant):
        return str(name.value)
    start = name.values[0] if isinstance(name, ast.JoinedStr) and name.values else getattr(name, "left", None)
    text = str(start.value) if isinstance(start, ast.Constant) else ""
    return text[: text.rfind(".") + 1] + "*"
