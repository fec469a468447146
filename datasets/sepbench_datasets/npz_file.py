"""Finds the inputs and labels in an `.npz` file. Shapes are checked before any value is read; nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepbench import InputError

PAIRS = (("x", "y"), ("x_test", "y_test"))


@dataclass(frozen=True)
class Array:
    """An array of an open archive, as its header describes it. Its values start `offset` bytes in."""

    archive: zipfile.ZipFile
    name: str
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @classmethod
    def named(cls, archive: zipfile.ZipFile, name: str) -> "Array":
        formats = np.lib.format
        with archive.open(f"{name}.npy") as file:
            short = formats.read_magic(file) == (1, 0)
            header = formats.read_array_header_1_0(file) if short else formats.read_array_header_2_0(file)
            array = cls(archive, name, *header, file.tell())
        if array.dtype.hasobject:
            raise InputError(f"{name} holds Python objects, which are never unpickled. Save it as numbers or as str.")
        return array

    @property
    def size(self) -> int:
        """The number of values. A character of text counts as one."""
        return math.prod(self.shape) * max(1, self.dtype.itemsize // 4 if self.dtype.kind in "SUV" else 1)

    def read(self) -> NDArray[Any]:
        with self.archive.open(f"{self.name}.npy") as file:
            return self._finite(np.lib.format.read_array(file, allow_pickle=False), 0)

    def stream(self, blocks: Iterable[slice]) -> Iterator[tuple[slice, NDArray[Any]]]:
        """The rows of each of `blocks`, which follow one another from row 0."""
        if self.fortran:
            whole = self.read()
            yield from ((rows, whole[rows]) for rows in blocks)
            return
        with self.archive.open(f"{self.name}.npy") as file:
            file.read(self.offset)
            for rows in blocks:
                shape = (rows.stop - rows.start, *self.shape[1:])
                block = np.frombuffer(file.read(math.prod(shape) * self.dtype.itemsize), self.dtype)
                yield rows, self._finite(block.reshape(shape), rows.start)

    def _finite(self, rows: NDArray[Any], first: int) -> NDArray[Any]:
        """In a flat row, NaN marks a missing cell."""
        if rows.dtype.kind == "f" and (bad := np.isinf(rows) if rows.ndim <= 2 else ~np.isfinite(rows)).any():
            row, *place = np.argwhere(bad)[0]
            value = "NaN" if np.isnan(rows[row, *place]) else "infinite"
            raise InputError(f"{self.name}[{', '.join(map(str, (first + row, *place)))}] is {value}.")
        return rows


@contextmanager
def arrays_in(path: Path) -> Iterator[dict[str, Array]]:
    """Those of x, y, x_test and y_test that the file has: one pair or both, of matching shapes."""
    try:
        with zipfile.ZipFile(path) as archive:
            held = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            arrays = {role: Array.named(archive, name) for role, name in _roles(held).items()}
            _check(arrays)
            yield arrays
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"not a whole .npz file, as numpy.savez writes it ({error}).") from None


def _roles(held: list[str]) -> dict[str, str]:
    """X, x_train and train_x all mean x. Passing over X_test would score other points than the user meant."""
    roles: dict[str, str] = {}
    for role in (role for pair in PAIRS for role in pair):
        letter, part = role[0], role[2:] or "train"
        spellings = (role.replace("_", ""), letter + part, part + letter)
        names = [role] if role in held else [name for name in held if name.lower().replace("_", "") in spellings]
        if len(names) > 1:
            raise InputError(f"both {names[0]!r} and {names[1]!r} could be {role}. Call the right one {role!r}.")
        if names:
            roles[role] = names[0]
    for pair in [pair for pair in PAIRS if roles.keys() & set(pair)] or PAIRS[:1]:
        for role in pair:
            if role not in roles:
                raise InputError(f"there is no array {role!r}; the file holds {', '.join(held[:20]) or 'none'}.")
    return roles


def _check(arrays: dict[str, Array]) -> None:
    pairs = [(arrays[inputs], arrays[labels]) for inputs, labels in PAIRS if inputs in arrays]
    for x, y in pairs:
        if x.dtype.kind not in "buif":
            raise InputError(f"{x.name}: values must be real numbers, got {x.dtype}.")
        if not (x.shape and x.size):
            raise InputError(f"{x.name}: there is no data.")
        if y.shape[:1] != x.shape[:1]:
            raise InputError(f"{y.name}: needs one label for each of the {x.shape[0]} rows, got shape {y.shape}.")
    first, last = pairs[0][0], pairs[-1][0]
    if (first.shape[1:] or (1,)) != (last.shape[1:] or (1,)):
        raise InputError(f"{last.name}: a row has shape {last.shape[1:]}, but {first.name}'s have {first.shape[1:]}.")
