"""sepbench: adversarial risk, bracketed between witnesses and certificates, above the floor S(2ε).

The public names are listed in `sepbench.public`. They load on first use, so that the command line starts
without importing torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.3.0"


if TYPE_CHECKING:
    from sepbench.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from sepbench import submodule` asks here first, and must not load everything.
        if name == "__all__" or not (name.startswith("_") or find_spec(f"{__name__}.{name}")):
            public = import_module("sepbench.public")
            if name == "__all__" or name in public.__all__:
                globals()[name] = getattr(public, name)
                return globals()[name]
        raise AttributeError(f"module 'sepbench' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(import_module("sepbench.public").__all__)
