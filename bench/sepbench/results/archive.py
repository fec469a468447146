"""A record's file: a NumPy `.npz` archive of per-point arrays and a JSON header. It holds no pickles."""

import hashlib
import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepbench.contracts.errors import InputError

FORMAT = 2
Arrays = dict[str, NDArray[Any]]


class Damaged(Exception):
    """A stored file is not what was written."""


class NewerFormat(InputError):
    """A stored file comes from a later release."""


def pack(header: bytes, arrays: Arrays) -> bytes:
    members = {"header": _bytes(header), "checksum": _bytes(_checksum(header, arrays)), **arrays}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **members)  # type: ignore[arg-type]
    return buffer.getvalue()


def unpack(data: bytes, name: str) -> tuple[Mapping[str, Any], Arrays]:
    """The header's fields and the arrays. Raises `NewerFormat`; any other exception means damage."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        header = archive["header"].tobytes()
        fields = json.loads(header)
        if fields["format"] > FORMAT:
            raise NewerFormat(
                f"{name} has record format {fields['format']}, and this sepbench reads up to {FORMAT}. "
                "Upgrade sepbench, or use another folder."
            )
        arrays = {member: archive[member] for member in archive.files if member != "header"}
    if arrays.pop("checksum").tobytes() != _checksum(header, arrays):
        raise ValueError("its checksum does not match")
    return fields, arrays


def _bytes(data: bytes) -> NDArray[np.uint8]:
    return np.frombuffer(data, dtype=np.uint8)


def _checksum(header: bytes, arrays: Arrays) -> bytes:
    digest = hashlib.sha256(header)
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}{array.dtype.str}".encode() + array.tobytes())
    return digest.digest()
