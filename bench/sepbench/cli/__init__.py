"""The `sepbench` command."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn


def main() -> None:
    """Exit 0: all done. 1: something failed, and the rest is kept. 2: bad input. 3: a gate missed. 130: interrupted."""
    from sepbench.cli.app import app
    from sepbench.contracts.errors import InputError

    try:
        with _no_silent_exit():
            app(prog_name="sepbench")
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


@contextmanager
def _no_silent_exit() -> Iterator[None]:
    """A user's code that ends the process, as a script may, must not pass for a command that has finished."""
    from sepbench.contracts.errors import InputError

    exit_now, pid = os._exit, os.getpid()

    def leave(status: int) -> NoReturn:
        if os.getpid() != pid:
            exit_now(status)
        raise SystemExit(f"it called os._exit({status})")

    os._exit = leave
    try:
        yield
    except SystemExit as error:
        frames = [(f, line) for f, line in traceback.walk_tb(error.__traceback__) if f.f_code is not leave.__code__]
        frame, line = frames[-1]
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("typer", "click", "rich"):  # rich: a closed pipe
            raise
        cause = f": {error.code}" if isinstance(error.code, str) else ""
        raise InputError(f"{Path(frame.f_code.co_filename).name}:{line} tried to end the process{cause}.") from None
    finally:
        os._exit = exit_now
