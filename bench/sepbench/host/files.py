"""Writes that happen whole or not at all, and never over a file of the user's."""

import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import quote

from sepbench.host.errors import InputError

_PARTIAL = ".*." + "[0-9a-f]" * 8 + ".partial"
_ABANDONED_AFTER_S = 3600


@dataclass(frozen=True)
class Output:
    """A folder that the user named, in which a command replaces or deletes only what it wrote itself.

    The hidden file `.sepbench-COMMAND` lists the checksum of each file written. A file that has been edited since
    is the user's. The list is only appended to, and before the file appears, so a crash or a second process
    cannot make a file of ours look foreign. Names are relative to `folder`.
    """

    folder: Path
    command: str
    recognise: Callable[[Path], bool] = lambda path: False
    """Whether the command wrote a file that is not listed: 0.2.0 kept no list, and a copy may have lost it."""

    def claim(self, *names: str) -> None:
        """Raise `InputError` unless all of `names` may be written. Call it before any work."""
        for place in {place for name in names for place in (self.folder / name).parents} | {self.folder}:
            if os.path.lexists(place) and not place.is_dir():
                raise InputError(f"out: {place} is not a folder.")
        present = {name: _entry(self.folder / name, name) for name in names if os.path.lexists(self.folder / name)}
        listed = self._listed()
        unlisted = {name: entry for name, entry in present.items() if entry not in listed}
        known = {entry.partition(" ")[2] for entry in listed}
        for name in unlisted:
            path, changed = self.folder / name, quote(os.fsencode(name)) in known
            if changed or not (path.is_file() and self.recognise(path)):
                why = "has been changed since" if changed else "is not a file that"
                raise InputError(
                    f"out: {path} {why} `sepbench {self.command}` wrote{' it' * changed}, and would be replaced. "
                    "Move it, or write somewhere else."
                )
        for entry in unlisted.values():
            self._list(entry)

    def existing(self, pattern: str) -> list[str]:
        """The names that match, to be claimed where only the work will tell which of them are written."""
        return [path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern)]

    def write(self, name: str, data: bytes) -> Path:
        with self.writing(name) as file:
            file.write(data)
        return self.folder / name

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """As `replacing`."""

        def enter(partial: Path) -> None:
            self.claim(name)
            if (entry := _entry(partial, name)) not in self._listed():
                self._list(entry)

        self.claim(name)
        with replacing(self.folder / name, enter) as file:
            yield file

    def discard(self, name: str) -> None:
        """Delete a file that is out of date, unless it is the user's."""
        with suppress(InputError):
            self.claim(name)
            (self.folder / name).unlink(missing_ok=True)

    @property
    def _ledger(self) -> Path:
        return self.folder / f".sepbench-{self.command}"

    def _listed(self) -> set[str]:
        return set(self._ledger.read_text("ascii", "replace").splitlines()) if self._ledger.is_file() else set()

    def _list(self, entry: str) -> None:
        with self._ledger.open("a", encoding="ascii") as file:
            file.write(f"{entry}\n")


def _entry(path: Path, name: str) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]} {quote(os.fsencode(name))}"


def write_atomic(path: Path, data: bytes) -> None:
    """Replace `path` with `data`. This is for the cache and for files named by a digest; others need an `Output`."""
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: Path, before: Callable[[Path], None] = lambda partial: None) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block ends well, once `before` has seen it.

    A crash or a full disk leaves the old file as it was.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        before(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def clear_abandoned(folder: Path) -> None:
    """Delete the unfinished files that killed processes left in `folder` and the folders just below it."""
    for path in [*folder.glob(_PARTIAL), *folder.glob(f"*/{_PARTIAL}")]:
        with suppress(FileNotFoundError):  # Another process has just finished it.
            if path.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                path.unlink()
