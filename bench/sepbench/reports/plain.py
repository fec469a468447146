"""The first step in showing any name or description that came from a plugin or a file."""


def plain(text: str) -> str:
    """`text` on one line, without characters that steer a terminal or reorder a page."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
