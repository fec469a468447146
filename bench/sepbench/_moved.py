"""Serves modules under the names that they had in 0.1.0, so that programs which import them keep working."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDERS = {
    "host": "cache files provenance quiet trust",
    "contracts": "adversary errors geometry params protocols randomness setting task",
    "plugins": "building registry specs",
    "results": "record rows store tables",
}
MOVED = {
    f"sepbench.{name}": f"sepbench.{folder}.{name}" for folder, names in _FOLDERS.items() for name in names.split()
} | {"sepbench.base": "sepbench.contracts.model"}


class OldNames:
    """An import finder, and its loader, that answer an old name with the very module that has the new one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
