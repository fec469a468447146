"""Suites: what to run, from a TOML file or from flags. The built-in ones are the files beside this one."""

import tomllib
from pathlib import Path

FOLDER = Path(__file__).parent


def builtin_suites() -> dict[str, str]:
    """Each built-in suite's description, by name."""
    return {path.stem: tomllib.loads(path.read_text("utf-8"))["description"] for path in sorted(FOLDER.glob("*.toml"))}
