"""The jobs that a suite file stands for."""

import pytest

from sepbench import InputError, Registry
from sepbench.cli.request import Request
from sepbench.running.plan import Plan
from sepbench.suites.suite import load_suite

SUITE = """
dataset = "iris"
model = ["linear", "mlp"]
defense = ["undefended", "pruned-nn", "cube:scheme=B"]
eps = 0.1
seeds = 2
one_seed = ["undefended", "pruned-nn"]
one_model = "pruned-nn"
"""
EVERY = [(model, seed) for model in ("linear", "mlp") for seed in (0, 1)]


def jobs(suite, **flags):
    suite, registry = Request(str(suite), flags, {}, []).resolve(print)
    plan = Plan(registry)
    plan.add_suite(suite)
    return sorted((job.defense.name, job.model.name, job.identity.seed) for job in plan.jobs.values())


def test_named_defenses_run_for_one_seed_or_one_model(tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE)
    once = [("pruned-nn", "linear", 0), ("undefended", "linear", 0), ("undefended", "mlp", 0)]
    assert jobs(tmp_path / "suite.toml") == [*(("cube", *each) for each in EVERY), *once]


def test_a_joining_defense_gets_every_seed_and_model(tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE.replace(', "cube:scheme=B"', ""))
    assert [job[1:] for job in jobs(tmp_path / "suite.toml", defense=["gaussian"]) if job[0] == "gaussian"] == EVERY


@pytest.mark.parametrize("value", ['["cube:scheme=B"]', "true", '"prunednn"'])
def test_only_names_are_taken(tmp_path, value):
    (tmp_path / "suite.toml").write_text(SUITE.replace('one_model = "pruned-nn"', f"one_model = {value}"))
    with pytest.raises(InputError, match="one_model: no defense of the suite has the name"):
        load_suite(str(tmp_path / "suite.toml"))


def test_the_full_suite_has_every_built_in_defense():
    built_in = {plugin.name for plugin in Registry().all("defense")}
    assert {defense for defense, _, _ in jobs("full")} == built_in
