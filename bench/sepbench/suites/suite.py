"""Reads a suite: a TOML file of experiments."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sepbench.contracts.errors import InputError, suggest
from sepbench.suites import FOLDER, builtin_suites
from sepbench.suites.experiment import KEYS, Experiment, read_experiment, refuse_unknown

MAX_BYTES = 1_000_000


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
    refuse_unknown(document, (*KEYS, "name", "description", "experiment", "one_seed", "one_model"))
    written = _written(document, overrides)
    known = sorted({defense.name for experiment in written for defense in experiment.defenses})
    one_seed, one_model = _names(document, "one_seed", known), _names(document, "one_model", known)
    return tuple(part for whole in written for part in _split(whole, one_seed, one_model))


def _names(document: dict[str, Any], key: str, known: list[str]) -> list[str]:
    given = document.get(key, [])
    names = given if isinstance(given, list) else [given]
    for name in names:
        if name not in known:
            raise InputError(f"{key}: no defense of the suite has the name {name!r}. {suggest(str(name), known)}")
    return names


def _split(whole: Experiment, one_seed: list[str], one_model: list[str]) -> Iterator[Experiment]:
    """The experiment without the defenses that run only once, then one for each of those.

    The first is kept even if it has no defense left, because those of the command line join it.
    """
    once = [defense for defense in whole.defenses if defense.name in (*one_seed, *one_model)]
    yield replace(whole, defenses=tuple(defense for defense in whole.defenses if defense not in once))
    for defense in once:
        seeds = 1 if defense.name in one_seed else whole.seeds
        models = whole.models[:1] if defense.name in one_model else whole.models
        yield replace(whole, defenses=(defense,), seeds=seeds, models=models)


def _written(document: dict[str, Any], overrides: Mapping[str, Any]) -> tuple[Experiment, ...]:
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
