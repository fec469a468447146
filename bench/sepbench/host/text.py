"""Keeps a plugin's words to a size that fits a table's cell."""

LONGEST = 1000


def brief(text: str, most: int = LONGEST) -> str:
    """`text`, with its middle left out if it has more than `most` characters. Any file can hold the result."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "")
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]} … {text[-half:]}"
