"""A record's file: a NumPy `.npz` archive of per-point arrays and a JSON header. It holds no pickles."""

import hashlib
import io
import json
import math
import mmap
import struct
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sepbench.contracts.errors import InputError
from sepbench.host import mapped

FORMAT = 3
Arrays = dict[str, NDArray[Any]]
_LOCAL_HEADER, _ZIP64_FIELD = 30, 20
"""Bytes before a member's data, besides its name and its padding."""
_PADDING_FIELD = 0xD935


class Damaged(Exception):
    """A stored file is not what was written."""


class NewerFormat(InputError):
    """A stored file comes from a later release."""


def pack(header: bytes, arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    write(buffer, header, arrays)
    return buffer.getvalue()


def write(file: IO[bytes], header: bytes, arrays: Arrays) -> None:
    """A large array is written a block at a time and left uncompressed, so that it can be read where it lies."""
    members = {"header": _bytes(header), "checksum": _bytes(_checksum(header, arrays)), **arrays}
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in members.items():
            entry = zipfile.ZipInfo(f"{name}.npy")
            if array.nbytes < mapped.LARGE:
                entry.compress_type = zipfile.ZIP_DEFLATED
                with archive.open(entry, "w") as member:
                    npy.write_array(member, array, allow_pickle=False)
                continue
            padding = -(file.tell() + _LOCAL_HEADER + len(entry.filename) + 4 + _ZIP64_FIELD) % npy.ARRAY_ALIGN
            entry.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array) | {"fortran_order": False})
                for rows in mapped.blocks(array):
                    member.write(np.ascontiguousarray(array[rows]).reshape(-1).view(np.uint8).data)


def unpack(data: bytes | mmap.mmap, name: str) -> tuple[dict[str, Any], Arrays]:
    """The header's fields and the arrays. Raises `NewerFormat`; any other exception means damage.

    Where `data` is a mapped file, its large arrays are views of it.
    """
    stream: Any = io.BytesIO(data) if isinstance(data, bytes) else data
    with zipfile.ZipFile(stream) as archive:
        header = _read(archive, archive.getinfo("header.npy"), data).tobytes()
        fields = json.loads(header)
        if fields["format"] > FORMAT:
            raise NewerFormat(
                f"{name} has record format {fields['format']}, and this sepbench reads up to {FORMAT}. "
                "Upgrade sepbench, or use another folder."
            )
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        arrays = {member: _read(archive, entry, data) for member, entry in entries.items() if member != "header"}
    if arrays.pop("checksum").tobytes() != _checksum(header, arrays):
        raise ValueError("its checksum does not match")
    return fields, arrays


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, data: bytes | mmap.mmap) -> NDArray[Any]:
    with archive.open(entry) as member:
        in_place = entry.compress_type == zipfile.ZIP_STORED and entry.file_size >= mapped.LARGE
        if isinstance(data, bytes) or not in_place or npy.read_magic(member) != (1, 0):
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)
        shape, fortran, dtype = npy.read_array_header_1_0(member)
        lengths = struct.unpack_from("<HH", data, entry.header_offset + _LOCAL_HEADER - 4)
        start = entry.header_offset + _LOCAL_HEADER + sum(lengths) + member.tell()
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran else "C")


def _bytes(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, dtype=np.uint8)


def _checksum(header: bytes, arrays: Arrays) -> bytes:
    digest = hashlib.sha256(header)
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}{array.dtype.str}".encode())
        for rows in mapped.blocks(whole := np.atleast_1d(array)):
            digest.update(whole[rows].tobytes())
    return digest.digest()
