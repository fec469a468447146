"""One experiment of a suite. Its keys are the flags of `sepbench run`, and most take a value or a list."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from sepbench.contracts.declarations import WORDS
from sepbench.contracts.errors import InputError, suggest
from sepbench.contracts.geometry import Rejection, Threat, parse_eps, parse_norm
from sepbench.plugins.registry import default_name
from sepbench.plugins.specs import Spec, format_value

MAX_JOBS = 100_000
KEYS = ("dataset", "defense", "eps", "model", "attack", "norm", "points", "seeds", "verifier", "rejection", *WORDS)

Item = TypeVar("Item")


def without_none(stages: Sequence[Item]) -> list[Item]:
    """The attacks or verifiers to run. `none` stands for no attack, or for no proof, not even the defense's own."""
    kept = [stage for stage in stages if str(stage) != "none"]
    if kept and len(kept) < len(stages):
        raise InputError("none stands alone.")
    return kept


def _grid(value: object) -> list[Spec]:
    """A spec, or a table `{name = ..., parameter = [...]}` that stands for every combination of its lists."""
    if isinstance(value, str):
        return [Spec.parse(value)]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise InputError(f'expected a spec such as "name:key=value" or a table with a name, got {value!r}.')
    axes = {name: axis if isinstance(axis, list) else [axis] for name, axis in value.items() if name != "name"}
    if not 0 < (size := math.prod(map(len, axes.values()))) <= MAX_JOBS:
        raise InputError(f"the grid of {', '.join(axes)} has {size:,} combinations; 1 to {MAX_JOBS:,} are allowed.")
    spec = Spec.parse(value["name"])
    return [
        Spec(spec.name, spec.params | dict(zip(axes, map(format_value, choice), strict=True)))
        for choice in itertools.product(*axes.values())
    ]


def _each(
    read: Callable[[Any], Iterable[Item]], then: Callable[[list[Item]], Iterable[Item]] = list, *, least: int = 1
) -> BeforeValidator:
    """Reads a value or a list of them."""

    def validate(given: object) -> tuple[Item, ...]:
        values = given if isinstance(given, list | tuple) else [given]
        if len(values) < least:
            raise InputError("give at least one.")
        return tuple(then([item for value in values for item in read(value)]))

    return BeforeValidator(validate)


def _ascending(eps: list[float]) -> tuple[float, ...]:
    return Threat.of(2, eps).eps if eps else ()


_Count = Annotated[int, Field(ge=1, strict=True)]


@dataclass(frozen=True)
class Experiment:
    """Every combination of its datasets, models, defenses, norms and seeds. No model means the task's default."""

    __pydantic_config__ = ConfigDict(alias_generator=lambda name: name if name in KEYS else name.removesuffix("s"))

    datasets: Annotated[tuple[Spec, ...], _each(_grid)]
    models: Annotated[tuple[Spec, ...], _each(_grid, least=0)]
    defenses: Annotated[tuple[Spec, ...], _each(_grid)]
    attacks: Annotated[tuple[Spec, ...], _each(_grid, without_none)]
    norms: Annotated[tuple[float, ...], _each(lambda norm: [parse_norm(norm)])]
    eps: Annotated[tuple[float, ...], _each(lambda eps: [parse_eps(eps)], _ascending, least=0)]
    """Empty for the whole curve."""
    points: _Count
    seeds: _Count
    verifiers: Annotated[tuple[Spec, ...], _each(_grid, without_none)] = ()
    """Empty for `none`."""
    rejection: Rejection = "error"


DEFAULTS: dict[str, Any] = {"model": [], "norm": 2, "points": 500, "seeds": 1}
_REQUIRED: dict[str, Any] = {"dataset": [], "defense": [], "eps": []}


def read_experiment(given: Mapping[str, Any]) -> Experiment:
    """Validate one experiment's keys, as TOML or the flags give them."""
    refuse_unknown(given, KEYS)
    usual = {"attack": default_name("attack"), "verifier": default_name("verifier")}
    try:
        experiment = TypeAdapter(Experiment).validate_python(_REQUIRED | DEFAULTS | usual | dict(given))
    except ValidationError as error:
        fault = error.errors()[0]
        key, cause = fault["loc"][0], fault.get("ctx", {}).get("error")
        reason = str(cause) if cause else f"{fault['msg'].removeprefix('Input ')}, not {fault['input']!r}."
        raise InputError(f"{key}: {reason.removeprefix(f'{key}: ')}") from None
    if not (experiment.attacks or experiment.verifiers):
        raise InputError("attack: with no attack and no verifier, there is nothing to run.")
    threat = {word: text for word in WORDS if (text := _spelt(word, given.get(word, "")))}
    return replace(experiment, datasets=tuple(Spec(each.name, each.params | threat) for each in experiment.datasets))


def _spelt(word: str, value: object) -> str:
    """A word of the threat model as a spec writes it, from a TOML table or list, or from a flag."""
    if isinstance(value, dict):
        value = [f"{name}:{format_value(size)}" for name, size in value.items()]
    if word == "target":
        return str(value)
    text = format_value(value).replace(",", "+")
    return text.replace("=", ":") if word == "unit" else text


def refuse_unknown(table: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            raise InputError(f"unknown key {key!r}. {suggest(key, keys)}")
