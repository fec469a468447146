"""What a repeated command does again: nothing that is finished, and all that has changed."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from sepbench import Evidence
from sepbench.cli.gate import Gate
from sepbench.host import progress
from sepbench.results.store import Store
from sepbench.results.tables import tables_of
from sepbench.verify.reports import table_discrepancies
from support.command import results, sepbench
from support.line import line_task, score

SLOW = """
import os, pathlib, time, torch, sepbench

@sepbench.verifier("slow")
def slow(setting, *, effort: float = 1.0):
    '''Proves the true radius of the first 10 × effort points, and dies at the thirteenth while a file says so.'''
    def stage(target, query):
        radius = query.lower.clone()
        for row, (x, _) in enumerate(query.x.tolist()):
            with open("asked", "a") as log:
                print(x, file=log)
            if abs(x) > 12.5 and pathlib.Path("die").exists():
                os._exit(3)
            time.sleep(2.1 * (abs(x) == 12 and pathlib.Path("die").exists()))
            radius[row] = 0.99 * abs(x) * (abs(x) <= 10 * effort)
            query[row : row + 1].report(sepbench.Evidence(radius[row : row + 1]))
        return sepbench.Evidence(radius)
    return stage
"""
NET = """
import torch, safetensors.torch, sepbench

def build():
    net = torch.nn.Linear(2, 2)
    net.load_state_dict(safetensors.torch.load_file("net.safetensors"))
    return net
"""
SHIFTED = """
import numpy as np, sepbench

@sepbench.defense("shifted")
def shifted(setting):
    shift = float(np.load("shift.npy"))
    return lambda x: setting.base(x - shift)
"""
RUN = ["run", "--dataset", "data.npz", "--model", "net.py", "--jobs", 1, "--out", "out"]


def save(boundary):
    save_file({"weight": torch.tensor([[0.0, 0], [1, 0]]), "bias": torch.tensor([0.0, -boundary])}, "net.safetensors")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Twenty points at −1, 2, −3, … 20 on a line, and a model that cuts it at 0."""
    monkeypatch.chdir(tmp_path)
    places = np.arange(1.0, 21) * (-1) ** np.arange(1, 21)
    np.savez("data.npz", x_test=np.stack([places, places * 0 + 0.5], 1), y_test=(places > 0).astype(int))
    for name, source in {"net.py": NET, "slow.py": SLOW, "shifted.py": SHIFTED}.items():
        (tmp_path / name).write_text(source)
    save(0)
    return tmp_path


def asked(folder):
    """The points that the verifier has been shown since the last look."""
    places = sorted(abs(int(float(line))) for line in (folder / "asked").read_text().split())
    (folder / "asked").unlink()
    return places


def test_a_killed_job_resumes_and_more_effort_continues(folder):
    command = [*RUN, "--eps", 0.5, "--attack", "none", "--plugin", "slow.py", "--verifier"]
    (folder / "die").touch()
    assert sepbench(*command, "slow").code == 1 and asked(folder) == list(range(1, 14))
    (folder / "die").unlink()
    assert sepbench(*command, "slow").code == 0 and asked(folder) == list(range(13, 21))
    assert list(results(folder / "out").adv_risk_certified) == [0.5] and not any(folder.glob("out/unfinished/*"))

    assert sepbench(*command, "slow:effort=1.5").code == 0 and asked(folder) == list(range(11, 21))
    assert sepbench(*command, "slow:effort=0.5").code == 0 and asked(folder) == list(range(1, 21))
    assert sorted(results(folder / "out").adv_risk_certified) == [0.25, 0.5, 0.75]
    assert (outcome := sepbench("verify", "out")).code == 0, outcome.out


def test_a_key_covers_the_weights_that_code_loads_for_itself(folder):
    command = [*RUN, "--eps", 0.5, "--attack", "midpoints", "--verifier", "none", "--plugin", "shifted.py"]

    def risks(expected):
        assert expected in sepbench(*command).err
        return list(results(folder / "out").risk)

    np.save("shift.npy", 0.0)
    assert risks("2 jobs to run") == [0, 0] == risks("0 jobs to run")
    np.save("shift.npy", 4.5)
    assert risks("1 jobs to run") == [0.1, 0]
    save(2.5)
    assert risks("2 jobs to run") == [0.15, 0.05]


def test_without_eps_each_point_gets_its_own_bracket(folder):
    assert sepbench(*RUN, "--reals", 0).code == 0
    points, truth = pd.read_csv(folder / "out/points.csv"), np.arange(1, 21)
    assert (
        (points.lower <= truth).all() and (truth <= points.upper).all() and (points.upper < 1.01 * points.lower).all()
    )
    assert results(folder / "out").curve.all()
    assert (outcome := sepbench("verify", "out")).code == 0, outcome.out


def test_a_gate_exits_3_when_a_row_misses(folder):
    command = [*RUN, "--eps", 2.5]
    assert sepbench(*command, "--min-certified", "90%", "--min-robust", 0.9, "--accuracy").code == 0
    assert "Robust accuracy" in (folder / "out/README.md").read_text()
    assert not list(
        table_discrepancies(tables_of(Store(folder / "out").read().records), folder / "out", same_release=True)
    )
    for flag in ("--min-certified", "--min-robust"):
        outcome = sepbench(*command, flag, 0.91)
        assert outcome.code == 3 and "accuracy 90.00% is below 91.00%" in outcome.err
    assert sepbench(*command, "--defense", "voronoi", "--min-robust", 0).code == 3  # It does not apply.


@pytest.mark.parametrize(
    ("flags", "certified", "claimed", "passes"),
    [
        ("timing-contended", np.nan, False, True),
        ("no-gradient-or-proof", np.nan, False, False),
        ("over-budget:pgd", 0.3, False, False),
        ("over-budget:pgd", 0.2, False, True),
        ("zero-gradients", 0.2, True, False),
    ],
)
def test_a_gate_trusts_a_flagged_attack_only_as_far_as_proofs_go(flags, certified, claimed, passes):
    row = {"flags": flags, "adv_risk": 0.1, "adv_risk_certified": certified, "claimed": claimed}
    rows = pd.DataFrame([row | {"dataset": "d", "model": "m", "label": "undefended", "eps": 1, "seed": 0}])
    assert (not list(Gate(robust=0.8).misses(SimpleNamespace(results=rows, skipped=rows[:0])))) == passes


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--eps 1 --min-robust 80", "such as 0.8"),
        ("--min-robust 0.8", "Give --eps"),
        ("--eps 1 --attack none --min-robust 0.8", "untested"),
        ("--eps 1 --verifier none --min-certified 0.8", "nothing is certified"),
        ("--eps 1 --verifier none --attack none", "nothing to run"),
        ("--eps 1 --attack none --attack pgd", "stands alone"),
    ],
)
def test_a_gate_that_could_mean_nothing_is_refused(flags, complaint):
    outcome = sepbench(*RUN, *flags.split())
    assert outcome.code == 2 and complaint in outcome.err


def test_a_model_alone_enters_a_published_contest_on_fewer_points(folder):
    flags = ["--dataset", "iris", "--norm", 2, "--model", "linear", "--points", 10, "--jobs", 1]
    assert sepbench("run", "--beside", "leaderboard", *flags, "--out", "out").code == 0
    assert set(results(folder / "out")[["defense", "model", "n"]].itertuples(index=False)) == {
        ("undefended", "linear", 10)
    }


def test_progress_moves_within_a_stage_and_shows_the_bracket(monkeypatch):
    def halves(setting):
        def stage(target, query):
            radius = query.x[:, 0].abs().double()
            for rows in torch.arange(len(query)).chunk(2):
                query[rows].report(Evidence(radius[rows]))
            return Evidence(radius)

        return stage

    said = []
    monkeypatch.setattr(progress, "QUIET_S", 0)
    monkeypatch.setattr(progress, "_EVERY_S", 0)
    monkeypatch.setattr(progress, "shown", lambda title: progress.listening(lambda status: said.append(status.place)))
    score(task=line_task(n=20, gap=0.5), attacks="none", verifiers=[halves], eps=0.1)
    assert list(dict.fromkeys(place for place in said if place.startswith("halves")))[:3] == [
        "halves 0/20, risk 0.0–100.0% at ε=0.1",
        "halves 10/20, risk 0.0–50.0% at ε=0.1",
        "halves 20/20, risk 0.0–0.0% at ε=0.1",
    ]
