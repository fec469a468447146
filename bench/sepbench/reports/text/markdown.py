"""Markdown in which names and descriptions stay text, on GitHub and in any CommonMark renderer."""

import re
from collections.abc import Iterable, Sequence

from sepbench.host.plain import plain
from sepbench.reports.text.wording import Name, Phrase, Quoted

# Punctuation that can start markup, an entity, GitHub's maths, an emoji or an automatic link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )", re.IGNORECASE)
_FITS_A_CODE_SPAN = re.compile(r"[^`|\\<>]+")


def text(value: str) -> str:
    """`value` as literal text, in a paragraph, a heading or a table's cell."""
    return _MARKUP.sub(r"\\\g<0>", plain(value))


def code(value: str) -> str:
    """A name in code type, or as plain text where renderers disagree about what it would hold."""
    return f"`{plain(value)}`" if _FITS_A_CODE_SPAN.fullmatch(plain(value)) else text(value)


def phrase(pieces: Phrase) -> str:
    def written(piece: str) -> str:
        if isinstance(piece, Quoted):
            return " " * piece.startswith(" ") + text(piece)
        return code(piece) if isinstance(piece, Name) else piece

    return "".join(map(written, pieces))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are Markdown already. A title ending in `:` aligns right; empty columns are left out."""
    body = list(rows)
    kept = [i for i in range(len(header)) if any(row[i] for row in body)]
    titles = [title.removesuffix(":") for title in header]
    rules = ["--:" if title.endswith(":") else "---" for title in header]
    return "\n".join(f"| {' | '.join(row[i] for i in kept)} |" for row in (titles, rules, *body)) if body else ""


def folded(summary: str, *blocks: str) -> str:
    """Blocks that open on a click. `summary` is HTML, so it must hold nothing of a user's."""
    return join(f"<details><summary>{summary}</summary>", *blocks, "</details>") if any(blocks) else ""


def section(heading: str, *blocks: str) -> str:
    """A heading over blocks, or nothing if they are all empty."""
    return join(heading, *blocks) if any(blocks) else ""


def join(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block)


def document(*blocks: str) -> bytes:
    return f"{join(*blocks)}\n".encode()
