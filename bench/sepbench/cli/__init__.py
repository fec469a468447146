"""The `sepbench` command."""

import sys


def main() -> None:
    """Exit 0: all done. 1: something failed, and the rest is kept. 2: bad input. 130: interrupted."""
    from sepbench.cli.app import app
    from sepbench.contracts.errors import InputError

    try:
        app(prog_name="sepbench")
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
