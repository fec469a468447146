"""Lets a module that is being traced name the nodes that its next steps make."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current: ContextVar[str | None] = ContextVar("name", default=None)


@contextmanager
def named(name: str) -> Iterator[None]:
    """The nodes made meanwhile that are not affine are called `name`, `name:1`, `name:2` and so on.

    An entrywise node's entries are in the row-major order of the tensor that it was applied to.
    """
    token = current.set(name)
    try:
        yield
    finally:
        current.reset(token)
