"""The first step in showing any name or description that came from a plugin or a file."""


def plain(text: str) -> str:
    """`text` on one line, without characters that steer a terminal or reorder a page."""
    return " ".join((text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)).split())


def shortened(text: str, room: int = 300) -> str:
    """At most `room` characters of `text`, the last an ellipsis if any were dropped."""
    return text if len(text) <= room else f"{text[: room - 1]}…"
