"""The file that holds a proof: gzip around safetensors, whose array `header` is JSON that names the other arrays."""

import gzip
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load

VERSION = 1
MAX_BYTES = 2**30
"""Of any file, unpacked."""
TABLES = ("above", "aim", "alpha", "assumed", "below", "beta_at", "nu", "rows", "share", "weights")
"""The arrays of a proof that may have two axes. Every other has one."""


class Rejected(Exception):
    """The proof does not prove its claim."""


class Unreadable(Exception):
    """A file is damaged, too large, or not what it should be."""


class NotReplayable(Exception):
    """The model or the proof holds something that the checker has no rule for."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Rejected(otherwise)


def read_file(path: Path) -> bytes:
    """Its contents, without their gzip if they have one."""
    try:
        return unpacked(path.read_bytes() if path.stat().st_size <= MAX_BYTES else None)
    except (OSError, Unreadable) as error:
        raise Unreadable(f"{path.name}: {getattr(error, 'strerror', error)}") from None


def unpacked(data: bytes | None) -> bytes:
    if data and data[:2] == b"\x1f\x8b":
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except Exception as error:
            raise Unreadable(f"it is damaged or cut short ({error})") from None
    if data is None or len(data) > MAX_BYTES:
        raise Unreadable(f"it is larger than {MAX_BYTES >> 30} GiB")
    return data


def document(data: bytes) -> dict[str, Any]:
    """The header, with an array in place of each {"@": name}."""
    plain = unpacked(data)
    try:
        arrays = load(plain)
        found = json.loads(
            arrays["header"].tobytes(), object_hook=lambda each: arrays[each["@"]] if "@" in each else each
        )
        version = found["sepbench"]
    except Exception:
        raise Unreadable("the proof is not in sepbench's format") from None
    if not isinstance(version, int) or version != VERSION:
        raise Unreadable(f"the proof is in format {version}, and this checker reads format {VERSION}")
    return dict(found)


def tidied(value: Any, name: str = "parts") -> Any:
    """A proof's parts with their vectors in 64 bits, so that no index can broadcast, act as a mask or overflow."""
    if isinstance(value, dict):
        return {key: tidied(each, key) for key, each in value.items()}
    if isinstance(value, list):
        require(all(isinstance(each, dict) for each in value), f"its {name[:20]!r} is malformed")
        return [tidied(each) for each in value]
    if isinstance(value, np.ndarray):
        require(value.dtype.kind in "biuf" and 0 < value.ndim < 2 + (name in TABLES), f"its {name[:20]!r} is malformed")
        return value if name in TABLES else value.astype(float if value.dtype.kind == "f" else int)
    return value
