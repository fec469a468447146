"""A classifier's state at one moment: its own, and what its author's code keeps in globals, classes and closures."""

import dis
import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import numpy as np
from torch import Tensor

from sepbench.contracts.model import Model
from sepbench.contracts.protocols import Classifier
from sepbench.contracts.setting import Setting
from sepbench.plugins.imports import is_library
from sepbench.plugins.origin import is_built_in

Place = tuple[object, str]
"""An object, and the name of one of its attributes."""


class Snapshot:
    """Copies share classes, modules and the setting's data. Raises whatever pickling does."""

    def __init__(self, classifier: Classifier, setting: Setting, *, variables: bool) -> None:
        """With `variables`, it covers those that the code of the classifier and of the base model refers to."""
        with io.BytesIO() as file:
            writer = Walker(file, data_of(setting))
            writer.dump(setting.base)
            of_base = len(writer.arrays)
            writer.dump(classifier)
            self._places: list[Place] = []
            while variables and writer.places:
                self._places.append(writer.places.pop())
                writer.dump(getattr(*self._places[-1]))
            self._saved, self._shared = file.getvalue(), writer.shared
        self.arrays = writer.arrays[of_base:]
        """The tensors and NumPy arrays that the classifier holds, besides the setting's and the base model's."""
        with self.revived():
            pass

    @classmethod
    def of(cls, classifier: Classifier, setting: Setting) -> "Snapshot | None":
        """The fullest one that can be made."""
        for variables in (True, False):
            with suppress(Exception):  # Anything may hold what cannot be pickled.
                return cls(classifier, setting, variables=variables)
        return None

    @contextmanager
    def revived(self) -> Iterator[tuple[Classifier, Model]]:
        """Copies of the classifier and the base model. Meanwhile, the variables are as they were too."""
        reader = _Reader(io.BytesIO(self._saved))
        reader.shared = self._shared
        base, classifier, *values = (reader.load() for _ in range(2 + len(self._places)))
        present = [getattr(*place) for place in self._places]
        try:
            for place, value in zip(self._places, values, strict=True):
                setattr(*place, value)
            yield classifier, base
        finally:
            for place, value in zip(self._places, present, strict=True):
                setattr(*place, value)


def data_of(setting: Setting) -> tuple[Tensor, ...]:
    return (setting.train.x, setting.train.y, setting.validation.x, setting.validation.y, setting.unlabeled)


class _Reader(pickle.Unpickler):
    shared: list[object]

    def persistent_load(self, number: int) -> object:
        return self.shared[number]


class _Globals:
    """A function's globals as attributes."""

    def __init__(self, names: dict[str, object]) -> None:
        self.__dict__ = names


class Walker(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the arrays that it meets, and the places in which the code that it meets could keep something."""

    def __init__(self, file: IO[bytes], data: Sequence[object]) -> None:
        """Classes, modules and `data` are not written, but `shared`."""
        super().__init__(file)
        self._data = data
        self._met: dict[int, object] = {}
        self.shared: list[object] = []
        self.arrays: list[Any] = []
        self.places: list[Place] = []

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, type | FunctionType):
            self._read(value)
        if isinstance(value, type | ModuleType) or any(value is tensor for tensor in self._data):
            self.shared.append(value)
            return len(self.shared) - 1
        if isinstance(value, Tensor | np.ndarray) and self._is_new(value):
            self.arrays.append(value)
        return None

    def _is_new(self, value: object) -> bool:
        new = id(value) not in self._met
        self._met[id(value)] = value
        return new

    def _read(self, code: type | FunctionType) -> None:
        module = code.__globals__.get("__name__") if isinstance(code, FunctionType) else code.__module__
        if not self._is_new(code) or not _is_editable(str(module).partition(".")[0]):
            return
        if isinstance(code, FunctionType):
            scope = _Globals(code.__globals__)
            used = {name: vars(scope)[name] for name in _names(code.__code__, "GLOBAL") if name in vars(scope)}
            self._note(scope, used)
            for other in filter(_is_editable_module, used.values()):
                names = _names(code.__code__, "ATTR", "METHOD")
                self._note(other, {name: vars(other)[name] for name in names if name in vars(other)})
            self._note(code, {"__defaults__": code.__defaults__} if code.__defaults__ else {})
            self._note(code, {name: value for name, value in vars(code).items() if name != "__signature__"})
            for cell in code.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    self._note(cell, {"cell_contents": cell.cell_contents})
        elif not issubclass(code, Enum):
            members = {name: getattr(value, "__func__", value) for name, value in vars(code).items()}
            own = {k: v for k, v in members.items() if isinstance(v, FunctionType) or not k.startswith(("__", "_abc"))}
            self._note(code, own)
            for parent in code.__bases__:
                self._read(parent)

    def _note(self, owner: object, values: dict[str, object]) -> None:
        for name, value in values.items():
            if isinstance(value, type | FunctionType):
                self._read(value)
            elif not (isinstance(value, ModuleType) or hasattr(type(value), "__get__")):
                self.places.append((owner, name))


def _names(code: CodeType, *kinds: str) -> list[str]:
    """The names that `code`, or a function inside it, reads or writes by instructions of these `kinds`."""
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith(kinds))
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each, *kinds))
    return [name for name in dict.fromkeys([*own, *inner]) if not name.startswith("__")]


def _is_editable_module(value: object) -> bool:
    return isinstance(value, ModuleType) and _is_editable(value.__name__.partition(".")[0])


@cache
def _is_editable(top: str) -> bool:
    """Whether the package `top` is a user's, and so neither a library nor sepbench."""
    ours = top == "sepbench" or is_built_in(SimpleNamespace(__module__=top))
    return top == "__main__" or not (ours or is_library(top))
