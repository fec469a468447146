"""The file that holds a proof, or a model that is no network. docs/proofs.md has the format."""

import gzip
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from safetensors.numpy import save

VERSION = 1


def packed(contents: Mapping[str, Any]) -> bytes:
    """`contents` is JSON in which any value may also be an array or a tensor."""
    arrays: dict[str, Any] = {}

    def reference(array: Any) -> dict[str, str]:
        arrays[name := str(len(arrays))] = np.array(
            array.numpy(force=True) if hasattr(array, "cpu") else array, order="C"
        )
        return {"@": name}

    header = json.dumps({"sepbench": VERSION, **contents}, default=reference, separators=(",", ":")).encode()
    return gzip.compress(save(arrays | {"header": np.frombuffer(header, np.uint8)}), 1, mtime=0)


def digest(data: bytes) -> str:
    """Of a file's contents, without their gzip."""
    return hashlib.sha256(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).hexdigest()


def proof_file(model: str, stated: str, parts: Sequence[Mapping[str, Any]]) -> bytes:
    """A proof with a part for each box of the property. `model` and `stated` are digests."""
    return packed({"model": model, "property": stated, "parts": list(parts)})
