"""Where sepbench keeps files between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$SEPBENCH_CACHE`, or else `sepbench` in the user's cache folder. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sepbench"
    return Path(os.environ.get("SEPBENCH_CACHE") or default).expanduser()
