"""Hashes of the files and folders that specs name."""

import hashlib
import os
from pathlib import Path


def file_digest(path: Path) -> str:
    """A hash of a file's bytes, or of the names and bytes of a folder's files."""
    if path.is_dir():
        listing = [(file.relative_to(path).as_posix(), bytes_digest(file)) for file in files_in(path)]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()
    return bytes_digest(path)


def bytes_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[Path]:
    """The files under `folder`, through links too, but for hidden ones and Python's caches."""
    found = []
    for place, folders, names in os.walk(folder, followlinks=True):
        above = {parent.resolve() for parent in (Path(place), *Path(place).parents)}
        folders[:] = [name for name in folders if _counts(name) and Path(place, name).resolve() not in above]
        found += [Path(place, name) for name in names if _counts(name) and Path(place, name).is_file()]
    return sorted(found, key=Path.as_posix)


def _counts(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__"
