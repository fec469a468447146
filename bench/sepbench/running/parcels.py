"""How objects pass between processes: as a pickle, with what is large in files that both sides map.

An array that already lives in a file is not copied at all. Each opening of a parcel gets its own copy-on-write
view, so a plugin that spoils its data spoils no other job's.
"""

import io
import os
import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import IO, Any, TypeAlias

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from sepbench.host import mapped

Part: TypeAlias = bytes | IO[bytes]
_ALIGNMENT = 64


@dataclass(frozen=True)
class Parcel:
    """The pickle, and then the files that it refers to."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, value: object) -> "Parcel":
        stream = io.BytesIO()
        packer = _Packer(stream)
        packer.dump(value)
        return cls((stream.getvalue(), *packer.files)).spilled()

    def open(self) -> Any:
        head = self.parts[0]
        stream = io.BytesIO(head) if isinstance(head, bytes) else mapped.map_file(head, private=True)
        return _Unpacker(stream, self.parts[1:]).load()

    def inline(self) -> "Parcel":
        """The same with no files, for another machine."""
        return Parcel(tuple(p if isinstance(p, bytes) else mapped.map_file(p, private=True)[:] for p in self.parts))

    def spilled(self) -> "Parcel":
        """The same with its large parts in files."""
        return Parcel(tuple(map(_spilled, self.parts)))


def send(connection: Connection, value: object) -> None:
    """Files pass as descriptors, over a connection within one machine."""
    parts = Parcel.of(value).parts
    connection.send([part if isinstance(part, bytes) else None for part in parts])
    for part in parts:
        if not isinstance(part, bytes):
            send_handle(connection, part.fileno(), 0)


def receive(connection: Connection) -> Any:
    parts = [os.fdopen(recv_handle(connection), "r+b", 0) if part is None else part for part in connection.recv()]
    return Parcel(tuple(parts)).open()


def _spilled(part: Part) -> Part:
    if not isinstance(part, bytes) or len(part) < mapped.LARGE:
        return part
    file = mapped.scratch_file()
    _append(file, np.frombuffer(part, np.uint8))
    return file


def _append(file: IO[bytes], data: NDArray[np.uint8]) -> int:
    """Write `data` at the end of `file`, and return where it starts."""
    start = file.seek(-(-file.seek(0, os.SEEK_END) // _ALIGNMENT) * _ALIGNMENT)
    for rows in mapped.blocks(data):
        block = data[rows].data
        while block:
            block = block[file.write(block) :]
    return start


def _is_cut_from_large(tensor: torch.Tensor) -> bool:
    """Its own size does not matter: a plain pickle of a slice holds all of what it was cut from."""
    plain = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_quantized)
    return plain and tensor.untyped_storage().nbytes() >= mapped.LARGE


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, protocol=5)
        self.files: list[IO[bytes]] = []
        self._copies: IO[bytes] | None = None
        self._copied: dict[tuple[int, int], tuple[int, object]] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        kind = type(value)
        if kind is Parcel:
            return ("parcel", tuple(part if isinstance(part, bytes) else self._number(part) for part in value.parts))
        if kind is np.ndarray and value.nbytes >= mapped.LARGE and value.flags.c_contiguous:
            if value.dtype.kind in "buif":
                return ("array", self._place(value.reshape(-1).view(np.uint8)), value.dtype.str, value.shape)
        elif kind is torch.Tensor and _is_cut_from_large(value):
            steps = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
            place = (
                self._place(value.as_strided((steps + 1,), (1,)).view(torch.uint8).numpy()) if value.numel() else None
            )
            return ("tensor", place, value.dtype, value.shape, value.stride())
        return None

    def _place(self, data: NDArray[np.uint8]) -> tuple[int, int, int, bool]:
        """The file, the offset and the size, and whether the bytes had to be copied there."""
        if found := mapped.locate(data.ctypes.data):
            return self._number(found[0]), found[1], len(data), False
        self._copies = self._copies or mapped.scratch_file()
        if (key := (data.ctypes.data, len(data))) not in self._copied:
            self._copied[key] = _append(self._copies, data), data  # Held, so that its address stays its own.
        return self._number(self._copies), self._copied[key][0], len(data), True

    def _number(self, file: IO[bytes]) -> int:
        if file not in self.files:
            self.files.append(file)
        return self.files.index(file)


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: Any, files: tuple[Part, ...]) -> None:
        super().__init__(stream)
        self._files = files
        self._bytes: dict[int, NDArray[np.uint8]] = {}
        self._made: dict[tuple[Any, ...], object] = {}

    def persistent_load(self, name: tuple[Any, ...]) -> object:
        if name[0] == "parcel":
            return Parcel(tuple(part if isinstance(part, bytes) else self._files[part] for part in name[1]))
        if name not in self._made:
            self._made[name] = self._make(*name)
        return self._made[name]

    def _make(self, kind: str, place: Any, dtype: Any, shape: tuple[int, ...], stride: tuple[int, ...] = ()) -> object:
        if place is None:
            return torch.empty(shape, dtype=dtype)
        number, start, size, copied = place
        if number not in self._bytes:
            part = self._files[number]
            # What its owner kept in memory stays in memory: to read it back again and again would only be slower.
            whole = bytearray(part) if isinstance(part, bytes) else mapped.map_file(part, private=True, stays=copied)
            self._bytes[number] = np.frombuffer(whole, np.uint8)
        data = self._bytes[number][start : start + size]
        if kind == "array":
            return data.view(dtype).reshape(shape)
        return torch.from_numpy(data).view(dtype).as_strided(shape, stride)
