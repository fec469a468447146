"""The files of code that this user has run, so that `verify` never runs a stranger's unasked."""

from collections.abc import Iterable
from contextlib import suppress

from sepbench.host.cache import cache_folder


def remember(digests: Iterable[str]) -> None:
    # Without a writable cache, `verify` merely has to be told.
    with suppress(OSError):
        for digest in digests:
            (cache_folder() / "trusted").mkdir(parents=True, exist_ok=True)
            (cache_folder() / "trusted" / digest).touch()


def is_trusted(digest: str) -> bool:
    return digest.isalnum() and (cache_folder() / "trusted" / digest).is_file()
