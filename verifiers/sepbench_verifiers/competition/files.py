"""Reads an instance's files, which may be gzipped. It needs no torch."""

import gzip
import zlib
from pathlib import Path
from typing import Any

MAX_BYTES = 2**30
"""Of one file, unpacked."""


class BadInstance(Exception):
    """A file is malformed, or holds something that is not supported. The message is for the user."""


def located(path: Path) -> Path:
    """`path`, or else its gzipped form, as lists of instances leave `.gz` out."""
    for each in (path, path.with_name(f"{path.name}.gz")):
        if each.is_file():
            return each
    raise BadInstance(f"{path}: no such file.")


def contents(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInstance(f"{path.name} cannot be read: {error}.") from None
    if len(data) > MAX_BYTES:
        raise BadInstance(f"{path.name} is larger than {MAX_BYTES >> 30} GiB.")
    return data


def onnx_model(path: Path) -> Any:
    """The model, with the weights that it keeps in other files."""
    import onnx

    data = contents(path)
    try:
        model = onnx.load_from_string(data)
        onnx.load_external_data_for_model(model, str(path.parent))
    except Exception as error:
        raise BadInstance(f"{path.name} cannot be read as ONNX: {first_line(error)}.") from None
    return model


def first_line(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)[:200].rstrip(".")
