"""Gives a worker the files that a plugin's parameters name, as they were when the run was planned."""

from pathlib import Path

from sepbench.contracts.errors import InputError
from sepbench.plugins.digests import file_digest, files_behind
from sepbench.results.header import FileNote
from sepbench.running.parcels import Parcel

_LARGEST_KEPT = 2**26
"""Bytes. For workers on this machine no copy is kept of more, so it must not change during the run."""


def packed(note: FileNote, *, elsewhere: bool) -> Parcel:
    """A copy of each file behind `note`, by its absolute path."""
    try:
        files = files_behind(Path(note.path))
        if not elsewhere and sum(file.stat().st_size for file in files) > _LARGEST_KEPT:
            files = []
        return Parcel.of({file: file.read_bytes() for file in files})
    except OSError:
        raise _changed(note) from None


def placed(note: FileNote, parcel: Parcel, scratch: Path) -> Path:
    """The file or folder itself if this machine has it unchanged, or else a copy in `scratch`."""

    def copy_of(path: Path) -> Path:
        return scratch / note.digest / path.relative_to(path.anchor)

    path = Path(note.path)
    if _is(note, path):
        return path
    for file, data in parcel.open().items():
        copy_of(file).parent.mkdir(parents=True, exist_ok=True)
        copy_of(file).write_bytes(data)
    if not _is(note, copy_of(path)):
        raise _changed(note)
    return copy_of(path)


def _is(note: FileNote, path: Path) -> bool:
    return path.exists() and file_digest(path) == note.digest


def _changed(note: FileNote) -> InputError:
    return InputError(f"{note.given} changed during the run. Repeat the command.")
