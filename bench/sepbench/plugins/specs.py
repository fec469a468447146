"""Specs, `name` or `name:key=value,key=value`, and their parameters validated against a plugin."""

import inspect
import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from sepbench.contracts.declarations import WORDS
from sepbench.contracts.errors import InputError, suggest
from sepbench.contracts.params import NAMES_A_MODEL
from sepbench.plugins.declaring import Plugin
from sepbench.plugins.threats import is_threat_word

FOLDERS = "/"
"""Among a plugin's suffixes, this stands for any folder."""
_RULES = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)


@dataclass(frozen=True)
class Spec:
    """A plugin's name, or a file's, and parameters as text."""

    name: str
    params: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name}:{format_params(self.params)}" if self.params else self.name

    @classmethod
    def parse(cls, text: str) -> "Spec":
        if ":" in text and os.path.exists(text):  # noqa: PTH110  Unlike Path, it takes a text of any length.
            return cls(text)
        name, _, rest = text.strip().partition(":")
        params: dict[str, str] = {}
        for item in filter(None, rest.split(",")):
            key, equals, value = (part.strip() for part in item.partition("="))
            if not (key and equals and value):
                raise InputError(f"{text!r}: {item!r} is not key=value. Write name:key=value,key=value.")
            if key in params:
                raise InputError(f"{text!r}: {key!r} is given twice.")
            params[key] = value
        return cls(name.strip(), params)


def format_value(value: object) -> str:
    """A parameter's value as a spec writes it."""
    if isinstance(value, tuple | list):
        return "+".join(map(format_value, value))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return repr(float(value)).removesuffix(".0") if isinstance(value, float) else str(value)


def format_params(params: Mapping[str, object]) -> str:
    return ",".join(f"{key}={format_value(value)}" for key, value in params.items())


@dataclass(frozen=True)
class Parameter:
    """One keyword-only parameter of a plugin."""

    name: str
    annotation: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def names_a_model(self) -> bool:
        return NAMES_A_MODEL in getattr(self.annotation, "__metadata__", ())

    @property
    def takes_several(self) -> bool:
        return any((typing.get_origin(option) or option) in (tuple, list) for option in _alternatives(self.annotation))

    def read(self, text: str) -> Any:
        """The value that `text` stands for. Raises pydantic's `ValidationError`."""
        options = _alternatives(self.annotation)
        if text.lower() == "none" and type(None) in options:
            return None
        for option in options:
            if typing.get_origin(option) is typing.Literal:
                for choice in typing.get_args(option):
                    if format_value(choice) == text:
                        return choice
        adapter: TypeAdapter[Any] = TypeAdapter(self.annotation, config=_RULES)
        return adapter.validate_python(text.split("+") if self.takes_several else text)


def _alternatives(annotation: Any) -> list[Any]:
    """The members of a union, stripped of their constraints."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _alternatives(arguments[0])
    if origin in (typing.Union, type(int | None)):
        return [option for argument in arguments for option in _alternatives(argument)]
    return [annotation]


@cache
def parameters(plugin: Plugin) -> dict[str, Parameter]:
    """A plugin's parameters. One without an annotation takes the type of its default."""
    found = {}
    scope = getattr(inspect.unwrap(plugin.factory), "__globals__", {})
    for name, each in list(inspect.signature(plugin.factory).parameters.items())[1:]:
        annotation = each.annotation
        if annotation is each.empty:
            annotation = str if each.default in (each.empty, None) else type(each.default)
        # Resolved one by one: the other annotations may name types imported only for a type checker.
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        resolved = typing.get_type_hints(holder, scope, {}, include_extras=True)[name]
        found[name] = Parameter(name, resolved, each.default)
    return found


@dataclass(frozen=True)
class Bound:
    """A plugin with a valid value for each of its parameters."""

    plugin: Plugin
    label: str
    """The spec as the user wrote it."""
    values: dict[str, Any]
    files: dict[str, tuple[str, Path]]
    """For each parameter that names a file: the path as given, and where the file is."""
    threat: dict[str, str | Path] = field(default_factory=dict)
    """What a dataset's spec says of the threat model."""

    def __call__(self, context: object) -> Any:
        return self.plugin.factory(context, **self.values)

    @property
    def params(self) -> str:
        """Every parameter, defaults included, as a spec writes them."""
        return format_params(self.values | {name: given for name, (given, _) in self.files.items()})

    @property
    def wrapped(self) -> list[str]:
        """The specs of the models that this one wraps."""
        return [self.values[name] for name, each in parameters(self.plugin).items() if each.names_a_model]


def bind(plugin: Plugin, params: Mapping[str, str], label: str, locate: Callable[[Path], Path]) -> Bound:
    """Validate `params`, and fill in the defaults. `locate` finds a file from its path as given."""
    who, known = f"{plugin.kind} {plugin.name!r}", parameters(plugin)
    values = {name: each.default for name, each in known.items()}
    threat: dict[str, str | Path] = {}
    for name, text in params.items():
        if plugin.kind == "dataset" and is_threat_word(name, text) and (name == "box" or name not in known):
            threat[name] = text
            continue
        if name not in known:
            choices = [*known, *WORDS] if plugin.kind == "dataset" else known
            hint = suggest(name, choices) if choices else "It takes none."
            raise InputError(f"{who} has no parameter {name!r}. {hint}")
        try:
            values[name] = known[name].read(text)
        except ValidationError as error:
            reasons = dict.fromkeys(item["msg"].removeprefix("Input ") for item in error.errors())
            hint = f" Join several values with +, as in {name}=0+1." if known[name].takes_several else ""
            raise InputError(f"{who}: {name}={text} is not valid: {'; or '.join(reasons)}.{hint}") from None
    files, takes_folders = {}, FOLDERS in plugin.suffixes or not plugin.suffixes
    for name, value in values.items():
        if value is inspect.Parameter.empty:
            raise InputError(f"{who} needs the parameter {name!r}, as in {plugin.name}:{name}=VALUE.")
        if isinstance(value, Path):
            values[name] = locate(value).absolute()
            if not (values[name].is_file() or (takes_folders and values[name].is_dir())):
                what = "file or folder" if FOLDERS in plugin.suffixes else "file"
                raise InputError(f"{who}: there is no {what} {str(value)!r}.")
            files[name] = (str(value), values[name])
    if boxes := threat.get("box"):
        threat["box"] = found = locate(Path(boxes)).absolute()
        if not found.is_file():
            raise InputError(f"{who}: there is no file {boxes!r}.")
        files["box"] = (str(boxes), found)
    return Bound(plugin, label, values, files, threat)
