"""Writes that happen whole or not at all."""

import os
import secrets
from pathlib import Path

PARTIAL = ".partial"


def write_atomic(path: Path, data: bytes) -> None:
    """Replace `path` with `data`. A crash or a full disk leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
