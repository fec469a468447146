"""Bad input exits 2 before anything is trained or written, and the message names the cause."""

import subprocess
import sys

import numpy as np
import pytest

from sepbench.suites.suite import load_suite
from support.command import sepbench

GOOD = {"--dataset": "iris", "--defense": "undefended", "--eps": "0.1"}


def refused(tmp_path, *arguments):
    outcome = sepbench("run", *arguments, "--out", tmp_path / "out")
    assert outcome.code == 2
    assert not (tmp_path / "out").exists()
    return outcome.err


def flags(**changes):
    chosen = GOOD | {f"--{key.replace('_', '-')}": value for key, value in changes.items()}
    return [part for flag, value in chosen.items() if value is not None for part in (flag, value)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dataset": "digitz"}, ["dataset", "'digits'"]),
        ({"dataset": "fashion-mnist:classes=0..6"}, ["classes=0..6", "with +"]),
        ({"defense": "ball-craving"}, ["defense", "'ball-carving'"]),
        ({"model": "mpl"}, ["model", "'mlp'"]),
        ({"model": "brittle:base=linaer"}, ["'linear'"]),
        ({"attack": "pdg"}, ["attack", "'pgd'"]),
        ({"defense": "cube:diamter=1"}, ["diamter", "'diameter'"]),
        ({"defense": "cube:diameter=wide"}, ["diameter=wide"]),
        ({"defense": "cube:diameter=-1"}, ["diameter=-1"]),
        ({"defense": "cube:diameter=nan"}, ["diameter=nan"]),
        ({"defense": "cube:scheme=C"}, ["scheme=C", "'A'"]),
        ({"defense": "cube:diameter"}, ["key=value"]),
        ({"defense": "gaussian:sigma=0.01,n=100"}, ["gaussian", "n"]),
        ({"eps": "-0.1"}, ["eps", "negative"]),
        ({"eps": "nan"}, ["eps"]),
        ({"eps": "1e-12"}, ["float32"]),
        ({"eps": "1e154"}, ["eps=1e+154", "at most 1e+30"]),
        ({"norm": "3"}, ["norm"]),
        ({"points": "0"}, ["points"]),
        ({"seeds": "0"}, ["seeds"]),
        ({"seeds": "1000000"}, ["limit"]),
        ({"device": "tpu"}, ["device"]),
        ({"time_limit": "0"}, ["time-limit"]),
        ({"dataset": "absent.npz"}, ["absent.npz"]),
        ({"plugin": "absent.py"}, ["absent.py"]),
    ],
)
def test_flags(tmp_path, change, words):
    message = refused(tmp_path, *flags(**change))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("x", "y", "word"),
    [
        ([[0.0], [np.inf]] * 9, [0, 1] * 9, "infinite"),
        ([[0.0]] * 9, [1] * 9, "single class"),
        ([[0], [1]], [0, 1], "few"),
    ],
)
def test_data(tmp_path, x, y, word):
    np.savez(tmp_path / "data.npz", x=x, y=y)
    assert word in refused(tmp_path, *flags(dataset=tmp_path / "data.npz"))


SUITE = 'dataset = "iris"\ndefense = "undefended"\neps = [0.1]\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dataset = iris", ["line 1"]),
        (SUITE + "seed = 3", ["'seed'", "'seeds'"]),
        (SUITE + "points = 1.5", ["points"]),
        (SUITE + "[[experiment]]\n[[experiment]]\neps = ['a']", ["experiment 2", "eps"]),
        (SUITE + "[experiment]", ["[[experiment]]"]),
        (SUITE + "model = {width = 3}", ["model", "name"]),
        (SUITE + "model = {name = 'mlp', noise = true}", ["noise"]),
        (SUITE + "model = {name = 'mlp', noise = []}", ["noise"]),
        ("", ["dataset"]),
        ("#" * 2_000_000, ["limit"]),
    ],
    ids=range(10),
)
def test_suites(tmp_path, text, words):
    (tmp_path / "suite.toml").write_text(text)
    message = refused(tmp_path, tmp_path / "suite.toml")
    assert all(word in message for word in words), message


def test_a_misspelt_suite(tmp_path):
    assert "'quick'" in refused(tmp_path, "quik")


def test_a_suite_saved_on_windows(tmp_path):
    (tmp_path / "clean.toml").write_text(SUITE)
    (tmp_path / "marked.toml").write_text(SUITE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "wide.toml").write_text(SUITE, encoding="utf-16")
    assert load_suite(str(tmp_path / "marked.toml")) == load_suite(str(tmp_path / "clean.toml"))
    assert "UTF-8" in refused(tmp_path, tmp_path / "wide.toml")


def test_a_run_does_not_replace_someone_elses_readme(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert sepbench("run", *flags(), "--out", tmp_path).code == 2
    assert (tmp_path / "README.md").read_text() == "mine"


def test_help_does_not_import_torch():
    code = "import sys, sepbench.cli.app; sys.exit('torch' in sys.modules or 'pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_huge_eps_is_no_bad_input(tmp_path):
    """Its exponent has a plus sign, which also joins the values of a grid."""
    outcome = sepbench("run", *flags(eps="1e16", model="linear", attack="none"), "--out", tmp_path)
    assert outcome.code == 0
    assert "1e16" in (tmp_path / "results.csv").read_text()
