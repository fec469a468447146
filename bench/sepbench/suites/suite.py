"""Reads and validates a suite. Its keys are the flags of `sepbench run`, and each takes a value or a list."""

import itertools
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sepbench.contracts.errors import InputError, suggest
from sepbench.contracts.geometry import Rejection, Threat, parse_eps, parse_norm
from sepbench.plugins.specs import Spec, format_value
from sepbench.suites import FOLDER, builtin_suites

MAX_BYTES = 1_000_000
MAX_JOBS = 100_000
DEFAULTS: dict[str, Any] = {
    "model": [],
    "attack": "strong",
    "norm": 2,
    "points": 500,
    "seeds": 1,
    "verifier": "auto",
    "rejection": "error",
}
KEYS = ("dataset", "defense", "eps", *DEFAULTS)

Item = TypeVar("Item")


@dataclass(frozen=True)
class Experiment:
    """Every combination of its datasets, models, defenses, norms and seeds. No model means the task's default."""

    datasets: tuple[Spec, ...]
    models: tuple[Spec, ...]
    defenses: tuple[Spec, ...]
    attacks: tuple[Spec, ...]
    norms: tuple[float, ...]
    eps: tuple[float, ...]
    points: int
    seeds: int
    verifiers: tuple[Spec, ...] = (Spec("auto"),)
    """Empty for `none`."""
    rejection: Rejection = "error"


@dataclass(frozen=True)
class Suite:
    experiments: tuple[Experiment, ...]
    folder: Path = Path()
    """Where to look first for the files that it names."""

    def locate(self, path: Path) -> Path:
        beside = self.folder / path.expanduser()
        return beside if beside.exists() else path.expanduser()


def load_suite(name: str, overrides: Mapping[str, Any] = {}) -> Suite:
    """A built-in suite or a TOML file, with `overrides` in place of every experiment's own keys."""
    path = FOLDER / f"{name}.toml" if name in builtin_suites() else Path(name)
    if not path.is_file():
        raise InputError(f"suite {name!r} is neither built in nor a file. {suggest(name, builtin_suites())}")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"the file is larger than the limit of {MAX_BYTES:,} bytes.")
        return Suite(_experiments(tomllib.loads(path.read_text("utf-8-sig")), overrides), path.parent)
    except UnicodeDecodeError:
        raise InputError(f"suite {name}: the file is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, OSError, InputError) as error:
        raise InputError(f"suite {name}: {error}") from None


def _experiments(document: dict[str, Any], overrides: Mapping[str, Any]) -> tuple[Experiment, ...]:
    _known(document, (*KEYS, "name", "description", "experiment"))
    shared = {key: value for key, value in document.items() if key in KEYS}
    if "experiment" not in document:
        return (read_experiment(shared | dict(overrides)),)
    tables = document["experiment"]
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError("experiment: write each one under a line [[experiment]].")
    experiments = []
    for number, table in enumerate(tables, 1):
        try:
            experiments.append(read_experiment(shared | table | dict(overrides)))
        except InputError as error:
            raise InputError(f"experiment {number}: {error}") from None
    return tuple(experiments)


def read_experiment(given: Mapping[str, Any]) -> Experiment:
    """Validate one experiment's keys, as TOML or the flags give them."""
    _known(given, KEYS)
    table = DEFAULTS | dict(given)
    for key in ("dataset", "defense", "eps", "attack", "norm", "verifier"):
        if table.get(key, []) == []:
            raise InputError(f"{key}: give at least one.")

    def each(key: str, read: Callable[[Any], Iterable[Item]]) -> tuple[Item, ...]:
        values = table[key] if isinstance(table[key], list | tuple) else [table[key]]
        return tuple(item for value in values for item in read(value))

    def specs(key: str) -> tuple[Spec, ...]:
        return each(key, lambda value: _grid(key, value))

    threat = Threat(2, each("eps", lambda value: [parse_eps(value)]), rejection=table["rejection"])
    return Experiment(
        datasets=specs("dataset"),
        models=specs("model"),
        defenses=specs("defense"),
        attacks=specs("attack"),
        norms=each("norm", lambda value: [parse_norm(value)]),
        eps=threat.eps,
        verifiers=tuple(without_none(specs("verifier"))),
        rejection=threat.rejection,
        points=_count("points", table["points"]),
        seeds=_count("seeds", table["seeds"]),
    )


def without_none(verifiers: Sequence[Item]) -> list[Item]:
    """The verifiers to run. `none` stands for no proof at all, not even the defense's own."""
    kept = [verifier for verifier in verifiers if str(verifier) != "none"]
    if kept and len(kept) < len(verifiers):
        raise InputError("verifier: none stands alone.")
    return kept


def _grid(key: str, value: object) -> list[Spec]:
    """A spec, or a table `{name = ..., parameter = [...]}` that stands for every combination of its lists."""
    if isinstance(value, str):
        return [Spec.parse(value)]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise InputError(f'{key}: expected a spec such as "name:key=value" or a table with a name, got {value!r}.')
    axes = {name: axis if isinstance(axis, list) else [axis] for name, axis in value.items() if name != "name"}
    size = 1
    for name, axis in axes.items():
        size *= len(axis)
        if not 0 < size <= MAX_JOBS:
            raise InputError(f"{key}: with {name}, the grid has {size:,} combinations; 1 to {MAX_JOBS:,} are allowed.")
    spec = Spec.parse(value["name"])
    return [
        Spec(spec.name, spec.params | dict(zip(axes, map(format_value, choice), strict=True)))
        for choice in itertools.product(*axes.values())
    ]


def _known(table: Mapping[str, Any], keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            raise InputError(f"unknown key {key!r}. {suggest(key, keys)}")


def _count(key: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{key}: expected a whole number of at least 1, got {value!r}.")
    return value
