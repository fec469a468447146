import numpy as np
import pandas as pd
import pytest

from sepbench import Registry
from sepbench.running.plan import Plan
from sepbench.suites import builtin_suites
from sepbench.suites.suite import load_suite
from support.command import results, sepbench, stamps

ROUND_INPUTS = '''
import sepbench


@sepbench.defense("round-inputs")
def round_inputs(setting: sepbench.Setting, *, step: float = 0.25) -> sepbench.Classifier:
    """Snap each feature to a grid before asking the base model."""
    return lambda x: setting.base((x / step).round() * step)
'''
SMALL = ["--dataset", "iris", "--model", "linear", "--attack", "random-search", "--jobs", 1]


def test_the_quick_suite(tmp_path):
    (tmp_path / "mine.py").write_text(ROUND_INPUTS)
    less = ["--points", 100, "--attack", "strong:effort=0.05,audit=4", "--verifier", "auto:effort=0.05"]
    outcome = sepbench("run", "--plugin", tmp_path / "mine.py", *less, "--out", tmp_path / "out")
    rows = results(tmp_path / "out")
    assert outcome.code == 0, outcome.err
    assert {"undefended", "cube", "ball-carving", "gaussian", "round-inputs"} <= set(rows.defense)
    assert "round-inputs" in outcome.out and "round-inputs" in (tmp_path / "out" / "README.md").read_text()
    assert (rows.groupby("dataset").separation.max() > 0).all()
    assert ((rows.separation <= rows.adv_risk) & (rows.risk <= rows.adv_risk)).all()
    assert not (rows.adv_risk > rows.adv_risk_certified).any()
    assert (rows.ratio.isna() == (rows.separation == 0)).all()
    assert rows.groupby("record").adv_risk.is_monotonic_increasing.all()
    checked = sepbench("verify", tmp_path / "out")
    assert checked.code == 0, checked.out


def test_editing_a_plugin_reruns_only_its_jobs(tmp_path):
    plugin, out = tmp_path / "mine.py", tmp_path / "out"
    command = ["run", *SMALL, "--plugin", plugin, "--eps", 0.1, "--out", out]
    command += ["--defense", "undefended", "--defense", "round-inputs"]
    plugin.write_text(ROUND_INPUTS)
    assert sepbench(*command).code == 0
    before, table = stamps(out), (out / "results.csv").read_bytes()
    assert "0 jobs to run" in sepbench(*command).err
    assert (stamps(out), (out / "results.csv").read_bytes()) == (before, table)

    plugin.write_text(ROUND_INPUTS.replace(".round()", ".round() * 0"))
    assert "1 jobs to run" in sepbench(*command).err
    rows = results(out).set_index("defense")
    assert {name for name in before if stamps(out)[name] != before[name]} == {f"{rows.record['round-inputs']}.npz"}
    assert rows.risk["round-inputs"] == pytest.approx(2 / 3)

    plugin.write_text(ROUND_INPUTS.replace("return", "1 / 0; return"))
    assert sepbench(*command).code == 1
    assert list(results(out).defense) == ["undefended"], "the old code's row must not stand for the new code"


def test_runs_into_one_folder_add_up_and_the_latest_command_wins(tmp_path):
    def run(*flags):
        assert sepbench("run", *SMALL, "--defense", "undefended", *flags, "--out", tmp_path).code == 0
        return dict(zip(results(tmp_path).eps, results(tmp_path).n, strict=True))

    assert run("--eps", 0.1, "--eps", 0.2, "--points", 20) == {0.1: 20, 0.2: 20}
    assert run("--eps", 0.2, "--eps", 0.3, "--points", 30) == {0.1: 20, 0.2: 30, 0.3: 30}
    assert run("--eps", 0.1, "--eps", 0.2, "--points", 20) == {0.1: 20, 0.2: 20, 0.3: 30}
    assert sepbench("verify", tmp_path).code == 0


COUNTED = """
import pathlib, torch, sepbench

@sepbench.model("counted")
def counted(training):
    module = torch.nn.Linear(training.dimension, training.classes)

    def train(generator):
        with pathlib.Path(__file__).with_name("trainings").open("a") as log:
            log.write(".")

    training.fit(module, train)
    return module
"""


def test_a_model_is_trained_once_for_all_workers_wrappers_and_later_runs(tmp_path):
    (tmp_path / "counted.py").write_text(COUNTED)
    command = ["run", "--plugin", tmp_path / "counted.py", "--dataset", "iris", "--attack", "random-search"]
    command += ["--model", "counted", "--model", "brittle:base=counted", "--eps", 0.1, "--out", tmp_path / "out"]
    assert sepbench(*command, "--seeds", 2, "--jobs", 2).code == 0
    assert sepbench(*command, "--seeds", 3, "--jobs", 1).code == 0
    assert sepbench("verify", tmp_path / "out").code == 0
    assert len(results(tmp_path / "out")) == 6
    assert (tmp_path / "trainings").read_text() == "."


def test_a_suite_file_with_a_grid_and_data_beside_it(tmp_path):
    x = np.random.default_rng(0).normal(size=(80, 40))
    np.savez(tmp_path / "data.npz", x=x, y=x[:, 0] > 0)
    (tmp_path / "suite.toml").write_text("""
        dataset = "data.npz"
        model = "linear"
        attack = "random-search"
        eps = 0.1
        [[experiment]]
        defense = { name = "cube", scheme = ["A", "B"], diameter = [1, 2.5] }
        [[experiment]]
        defense = "lipschitz"
    """)
    assert sepbench("run", tmp_path / "suite.toml", "--jobs", 1, "--out", tmp_path / "out").code == 0
    labels = {f"cube:scheme={scheme},diameter={diameter}" for scheme in "AB" for diameter in (1, 2.5)}
    assert set(results(tmp_path / "out").label) == labels
    skipped = pd.read_csv(tmp_path / "out" / "skipped.csv")
    assert list(zip(skipped.defense, skipped.outcome, strict=True)) == [("lipschitz", "not applicable")]


@pytest.mark.parametrize("name", builtin_suites())
def test_builtin_suites_name_real_plugins(name):
    suite, registry = load_suite(name), Registry()
    for experiment in suite.experiments:
        for kind in ("dataset", "model", "defense", "attack"):
            assert all(registry.bind(kind, spec) for spec in getattr(experiment, f"{kind}s"))


def test_keys_follow_the_data(tmp_path):
    def keys(value):
        np.savez(tmp_path / "data.npz", x=np.arange(40.0) + value, y=np.arange(40) % 2)
        plan = Plan(Registry())
        plan.add_suite(load_suite("quick", {"dataset": str(tmp_path / "data.npz")}))
        return {slot: job.key for slot, job in plan.jobs.items()}

    first, again, changed = keys(0), keys(0), keys(1)
    assert first == again
    assert set(first) == set(changed) and not set(first.values()) & set(changed.values())


FITTED = """
import pathlib, time, torch, sepbench

@sepbench.defense("fitted")
def fitted(setting):
    module = torch.nn.Linear(setting.dimension, setting.classes)

    def train(generator):
        with pathlib.Path(__file__).with_name("trainings").open("a") as log:
            log.write(".")
        time.sleep(0.2)
        module.weight.data = torch.randn(module.weight.shape, generator=torch.Generator().manual_seed(time.time_ns()))

    setting.fit(module, train)
    return lambda x: module(x).argmax(1)

sepbench.attack("idle", standalone=True)(lambda setting: lambda target, x, y, eps: x)
"""


def test_a_defense_is_fitted_once_for_all_adversaries_later_runs_and_verify(tmp_path):
    (tmp_path / "fitted.py").write_text(FITTED)
    command = ["run", *SMALL, "--plugin", tmp_path / "fitted.py", "--defense", "fitted", "--attack", "idle"]
    command += ["--eps", 0.1, "--jobs", 2, "--out", tmp_path / "out"]
    assert sepbench(*command).code == sepbench(*command, "--points", 30).code == 0
    checked = sepbench("verify", tmp_path / "out")
    assert checked.code == 0, checked.out
    rows = results(tmp_path / "out")
    assert (tmp_path / "trainings").read_text() == "."
    assert len(rows) == 2 and rows.risk.nunique() == 1 and (rows.fit_s >= 0.2).all()
    assert sepbench(*command, "--seeds", 2).code == 0
    assert (tmp_path / "trainings").read_text() == ".."


BOASTS = """
import torch, sepbench

class Boasts:
    def __init__(self, setting):
        self.base = setting.base

    def __call__(self, x):
        return self.base(x)

    def certify(self, x, y, threat):
        return sepbench.Certificate(torch.full((len(x),), 9.0))

sepbench.defense("boasts")(lambda setting: Boasts(setting))
"""


def test_a_false_certificate_keeps_its_row_and_fails_the_command_each_time(tmp_path):
    (tmp_path / "boasts.py").write_text(BOASTS)
    command = ["run", *SMALL, "--plugin", tmp_path / "boasts.py", "--defense", "boasts", "--eps", 1, "--out", tmp_path]
    for planned in ("1 jobs to run", "0 jobs to run"):
        outcome = sepbench(*command)
        assert outcome.code == 1 and planned in outcome.err and "failed: iris / linear / boasts" in outcome.err
        assert list(results(tmp_path).defense) == ["boasts"]


UNTRAVELLED = """
import os, threading, torch, sepbench

def only_in(pid):
    assert pid == os.getpid()

class Homesick:
    def __reduce__(self):
        return only_in, (os.getpid(),)

class Sign:
    def __init__(self, burden):
        self.burden = Homesick() if burden == "homesick" else threading.Lock()

    def __call__(self, x):
        return (x[:, 0] > 0).long()

@sepbench.dataset("line")
def line(generator, *, burden: str):
    x = torch.randn(100, 1, generator=generator)
    return sepbench.Task.from_arrays(x, x[:, 0] > 0, own_model=Sign(burden), model="own")
"""


@pytest.mark.parametrize("burden", ["homesick", "lock"])
def test_no_job_is_lost_to_a_task_or_a_model_that_does_not_survive_pickling(tmp_path, burden):
    (tmp_path / "line.py").write_text(UNTRAVELLED)
    flags = ["--plugin", tmp_path / "line.py", "--dataset", f"line:burden={burden}", "--attack", "random-search"]
    outcome = sepbench("run", *flags, "--eps", 0.1, "--seeds", 4, "--jobs", 2, "--out", tmp_path / "out")
    assert outcome.code == 0, outcome.err
    assert list(results(tmp_path / "out").risk) == [0] * 4


def test_a_refused_model_ends_the_command_before_any_job(tmp_path):
    (tmp_path / "net.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear(7, 3)")
    outcome = sepbench(
        "run", *SMALL, "--model", f"{tmp_path}/net.py:trained_on=train", "--eps", 0.1, "--out", tmp_path / "out"
    )
    assert outcome.code == 2 and "net.py" in outcome.err.splitlines()[-1]
    assert not stamps(tmp_path / "out")


SLOW = """
import sepbench
from sepbench.host import progress

@sepbench.defense("slow")
def slow(setting):
    job = progress._job.get()
    job.start, job.next_word = job.start - 100, 0
    progress.report("sorting", 3, 7)
    return setting.base
"""


def test_a_long_job_says_where_it_is(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    outcome = sepbench("run", *SMALL, "--plugin", tmp_path / "slow.py", "--eps", 0.1, "--out", tmp_path / "out")
    assert "slow / random-search / norm 2 / seed 0: sorting 3/7, 10" in outcome.err
