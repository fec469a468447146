"""Conformance checks: small named tests of a plugin's contract, for `sepbench check` and for pytest."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal
from unittest import SkipTest

from sepbench.contracts.errors import InputError, NotApplicable, PluginError, suggest
from sepbench.plugins.declaring import KINDS
from sepbench.plugins.loading import PluginFile
from sepbench.plugins.registry import Registry, describe
from sepbench.plugins.specs import Bound, Spec

_FOUNDATIONS = frozenset({"builds", "shapes", "label-range"})


@dataclass(frozen=True)
class Check:
    """Calling it raises `AssertionError` if the plugin fails, and `unittest.SkipTest` if it does not apply."""

    plugin: str
    name: str
    test: Callable[[], None]

    def __call__(self) -> None:
        try:
            self.test()
        except NotApplicable as error:
            raise SkipTest(str(error)) from None
        except PluginError as error:
            raise AssertionError(str(error)) from error

    def __str__(self) -> str:
        return f"{self.plugin}: {self.name}"


@dataclass(frozen=True)
class CheckResult:
    plugin: str
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""


def conformance_checks(
    target: str | Path, plugin_files: Iterable[str | Path] = (), *, dataset: str | None = None
) -> list[Check]:
    """The checks for a plugin's spec, or for every plugin of a `.py` file. Nothing is built until one is called.

        @pytest.mark.parametrize("check", sepbench.conformance_checks("my-defense:step=0.5"), ids=str)
        def test_conformance(check):
            check()

    They run on a small synthetic task, or on `dataset` and its default model.
    """
    # Imported here, because every import of the public names passes through this module.
    from sepbench.authoring import (
        attack_checks,
        classifier_checks,
        dataset_checks,
        defense_checks,
        model_checks,
        verifier_checks,
    )
    from sepbench.authoring.trial import Trial

    tests = {
        "defense": classifier_checks.TESTS + defense_checks.TESTS,
        "model": classifier_checks.TESTS + model_checks.TESTS,
        "attack": attack_checks.TESTS,
        "verifier": verifier_checks.TESTS,
        "dataset": dataset_checks.TESTS,
    }
    registry, plugins = _find(str(target), list(plugin_files))
    given = None if dataset is None else registry.bind("dataset", dataset)
    return [
        Check(f"{trial.plugin.plugin.kind} {trial.plugin.label}", test.__name__.replace("_", "-"), partial(test, trial))
        for trial in (Trial(registry, plugin, given) for plugin in plugins)
        for test in tests[trial.plugin.plugin.kind]
    ]


def run_checks(
    target: str | Path, plugin_files: Iterable[str | Path] = (), *, dataset: str | None = None
) -> Iterator[CheckResult]:
    """Run each check in turn. A plugin that cannot be built, or cannot answer, is not checked further."""
    given_up = set()
    for check in conformance_checks(target, plugin_files, dataset=dataset):
        if check.plugin not in given_up:
            result = _run(check)
            if result.outcome != "passed" and check.name in _FOUNDATIONS:
                given_up.add(check.plugin)
            yield result


def _run(check: Check) -> CheckResult:
    try:
        check()
    except SkipTest as error:
        return CheckResult(check.plugin, check.name, "skipped", str(error))
    except AssertionError as error:
        return CheckResult(check.plugin, check.name, "failed", str(error) or describe(error))
    except (Exception, SystemExit) as error:
        return CheckResult(check.plugin, check.name, "failed", describe(error))
    return CheckResult(check.plugin, check.name, "passed")


def _find(target: str, files: list[str | Path]) -> tuple[Registry, list[Bound]]:
    if target.endswith(".py") and ("=" not in target or Path(target).is_file()):
        file = PluginFile.read(target)
        registry = Registry([*files, file])
        if file.path.name in registry.broken:
            raise InputError(f"{target} failed to load: {registry.broken[file.path.name]}")
        own = [p for kind in KINDS for p in registry.all(kind) if registry.file_of(p) == file]
        if not own:
            raise InputError(f"{target} declares no plugin. `sepbench new defense NAME` writes one to start from.")
        return registry, [registry.bind(plugin.kind, Spec(plugin.name)) for plugin in own]
    registry, spec = Registry(files), Spec.parse(target)
    every = [plugin for kind in KINDS for plugin in registry.all(kind)]
    kinds = dict.fromkeys(p.kind for p in every if p.name == spec.name or spec.name.lower().endswith(p.suffixes))
    if not kinds:
        hint = suggest(spec.name, {plugin.name for plugin in every})
        broken = "".join(f" {name} failed to load: {error}" for name, error in registry.broken.items())
        raise InputError(f"unknown plugin {spec.name!r}. {hint}{broken}")
    return registry, [registry.bind(kind, spec) for kind in kinds]
