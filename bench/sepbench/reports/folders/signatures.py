"""Tells sepbench's reports from a user's files by their contents, where no list of written files names them."""

import re
from collections.abc import Callable
from pathlib import Path

_OPENINGS = {
    ".csv": rb"dataset,model,defense,(params|label),|run,command,version,|record,index,label,|panel,series,variable,",
    ".gz": rb"\x1f\x8b\x08\0\0\0\0\0",
    ".html": rb'<!doctype html>.*<meta name="generator" content="sepbench leaderboard">',
    ".tex": rb"% Written by `sepbench leaderboard`",
    ".png": rb"\x89PNG.{21}\x03",
    ".pdf": rb"%PDF-1\.4\n%\xac\xdc \xab\xba",
    ".svg": rb"<\?xml.*<dc:title>Matplotlib",
}
"""By suffix. Pictures hold no name of ours, only the marks of how they were saved."""


def mark(command: str) -> str:
    """The first line of a command's Markdown pages."""
    return f"<!-- Written by `sepbench {command}`. -->"


def linked_from(folder: Path, opening: str) -> Callable[[Path], bool]:
    """Recognises the pages in `folder` that start with `opening`, and the files of our kinds that they link to."""

    def recognise(path: Path) -> bool:
        if path.suffix == ".md":
            return is_page(path, opening)
        pages = (page for page in (folder / "README.md", *folder.glob("datasets/*.md")) if is_page(page, opening))
        # A table that is empty has no link.
        link = b"" if path.suffix in (".csv", ".gz") else f"{path.relative_to(folder).as_posix()})".encode()
        return looks_generated(path) and any(link in page.read_bytes() for page in pages)

    return recognise


def is_page(path: Path, opening: str) -> bool:
    """What follows the opening's last word has differed between releases."""
    return path.is_file() and _start(path).startswith(opening.removesuffix(" -->").encode())


def looks_generated(path: Path) -> bool:
    return path.suffix in _OPENINGS and re.match(_OPENINGS[path.suffix], _start(path), re.DOTALL) is not None


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2000)
