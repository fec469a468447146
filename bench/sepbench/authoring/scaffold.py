"""Writes a new plugin that works as it is."""

import keyword
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from sepbench.contracts.errors import InputError, suggest
from sepbench.plugins.declaring import KINDS

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_USED_BY_TEMPLATES = frozenset({"sepbench", "torch", "range", "len", "int", "float"})


def new_plugin(kind: str, name: str, folder: Path | str) -> Path:
    """Write `folder/NAME.py`, which declares a plugin of this kind under `name`. No file is ever overwritten."""
    if kind not in KINDS:
        raise InputError(f"unknown kind of plugin {kind!r}. {suggest(kind, KINDS)}")
    if not _NAME.fullmatch(name):
        raise InputError(f"name {name!r}: use a letter, then up to 63 letters, digits, '-' or '_', as in my-{kind}.")
    function = name.lower().replace("-", "_")
    if keyword.iskeyword(function) or function in _USED_BY_TEMPLATES:
        function += f"_{kind}"
    templates = Environment(loader=PackageLoader(__package__), undefined=StrictUndefined, keep_trailing_newline=True)
    source = templates.get_template(f"{kind}.py.jinja").render(name=name, function=function)
    path = Path(folder) / f"{name}.py"
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(source)
    except FileExistsError:
        raise InputError(f"{path} exists already, and was left as it is. Choose another name.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    return path
