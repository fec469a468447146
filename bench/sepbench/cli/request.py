"""Turns the flags of `sepbench run` into a suite."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sepbench.contracts.errors import InputError
from sepbench.plugins.registry import Registry, default_name
from sepbench.plugins.specs import Spec
from sepbench.suites.experiment import read_experiment
from sepbench.suites.suite import Suite, load_suite


@dataclass(frozen=True)
class Request:
    suite: str | None
    keys: Mapping[str, Any]
    """The flags that are also keys of a suite; None where not given."""
    table: Mapping[str, str | None]
    """The flags that are parameters of a dataset."""
    plugins: list[Path]
    beside: Path | None = None
    """A leaderboard whose contests stand in for a suite."""

    def resolve(self, note: Callable[[str], None]) -> tuple[Suite, Registry]:
        """Flags replace a suite's keys, but defenses join it: those of `--defense`, or else of `--plugin` files."""
        keys = {key: value for key, value in self.keys.items() if value is not None}
        named = keys.pop("defense", [])
        from_flags = self.suite is None and ("dataset" in keys or bool(named))
        if self.beside:
            suite = self._contests(self.beside, keys)
        elif from_flags:
            suite = Suite((read_experiment(keys | {"defense": named or [default_name("defense")]}),))
        else:
            suite = load_suite(self.suite or "quick", keys)
        registry = Registry(self.plugins, suite.locate)
        for name, reason in registry.broken.items():
            note(f"{name} failed to load, and its plugins are left out: {reason}")
        joining = [Spec.parse(spec) for spec in named]
        if not joining:
            listed = {spec.name for experiment in suite.experiments for spec in experiment.defenses}
            offered = [plugin.name for plugin in registry.all("defense") if registry.file_of(plugin)]
            joining = [] if listed & set(offered) else [Spec(name) for name in offered]
        if self.beside and not joining:
            if "model" not in keys:
                raise InputError("beside: give a --model or a --defense, or a --plugin that declares a defense.")
            joining, seeds = [Spec(default_name("defense"))], keys.get("seeds", 1)
            suite = Suite(tuple(replace(experiment, seeds=seeds) for experiment in suite.experiments))
        experiments = [
            replace(
                experiment,
                datasets=tuple(with_options(dataset, self.table) for dataset in experiment.datasets),
                defenses=(*experiment.defenses, *(spec for spec in joining if spec not in experiment.defenses)),
            )
            for experiment in suite.experiments
        ]
        return replace(suite, experiments=tuple(experiments)), registry

    def _contests(self, leaderboard: Path, keys: Mapping[str, Any]) -> Suite:
        from sepbench.reports.folders.published import experiments_of

        if self.suite:
            raise InputError("beside: the leaderboard's contests are the suite. Leave the suite out.")
        experiments = (
            read_experiment(each | {"defense": default_name("defense")}) for each in experiments_of(leaderboard, keys)
        )
        return Suite(tuple(replace(experiment, defenses=()) for experiment in experiments))


def with_options(dataset: Spec, options: Mapping[str, str | None]) -> Spec:
    return Spec(dataset.name, dataset.params | {key: value for key, value in options.items() if value is not None})


def checked_device(device: str, *, here: bool = True) -> str:
    """Refuse a device that does not exist. One on another machine can only be spelt right."""
    kind, _, index = device.partition(":")
    if device != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise InputError(f"device: {device!r} is not supported. Choose from: cpu, cuda, cuda:N.")
    if here and kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: torch finds no {device} on this machine. Use --device cpu.")
    return device
