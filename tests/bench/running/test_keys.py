"""An edit reruns all that it can change, and nothing else."""

import shutil
import sys
from pathlib import Path

import pytest

from sepbench import Registry, run_file
from sepbench.plugins.digests import file_digest
from sepbench.running.plan import Plan
from sepbench.suites.experiment import read_experiment
from sepbench.suites.suite import Suite
from support.command import results, sepbench

SMALL = ["--dataset", "iris", "--attack", "random-search", "--eps", 0.1]
CONSTANT = """
import sepbench

@sepbench.defense("{name}")
def constant(setting):
    def classify(x):
        from utils import answer
        return answer(setting.base(x))
    return classify
"""


@pytest.fixture(autouse=True)
def imports_are_put_back(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("utils", "nets", "nets.small", "far", "deep"):
        sys.modules.pop(name, None)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / next(iter(files))


def keys(plugins=(), **experiment):
    plan = Plan(Registry(plugins))
    plan.add_suite(Suite((read_experiment({"dataset": "iris", "model": "linear", "eps": 0.1} | experiment),)))
    return {job.identity.defense: job.key for job in plan.jobs.values()}, set(plan.models)


@pytest.mark.parametrize(
    "files",
    [
        {"main.py": "from utils import VALUE", "utils.py": "VALUE = 1"},
        {"main.py": "from utils import VALUE", "utils.py": "from deep import *", "deep.py": "VALUE = 1"},
        {"main.py": "import nets.small\nVALUE = nets.small.VALUE", "nets/small.py": "VALUE = 1"},
        {"main.py": "from nets import VALUE", "nets/__init__.py": "from .small import *", "nets/small.py": "VALUE = 1"},
        {"nets/main.py": "from .small import VALUE", "nets/small.py": "VALUE = 1"},
        {"nets/main.py": "from nets.small import VALUE", "nets/__init__.py": "", "nets/small.py": "VALUE = 1"},
        {"main.py": "def f():\n try: import utils\n finally: return utils.VALUE\nVALUE = f()", "utils.py": "VALUE = 1"},
        {"main.py": "VALUE = __import__('UTILS'.lower()).VALUE", "utils.py": "VALUE = 1"},
        {
            "main.py": "import importlib\nVALUE = importlib.import_module(f'nets.{\"small\"}').VALUE",
            "nets/small.py": "VALUE = 1",
        },
        {
            "main.py": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\nfrom utils import VALUE",
            "utils.py": "VALUE = 1",
        },
    ],
)
def test_a_file_runs_with_the_modules_beside_it_and_sees_their_edits(tmp_path, files):
    main, last = write(tmp_path, files), list(files)[-1]
    before = file_digest(main)
    assert run_file(main).VALUE == 1
    assert file_digest(shutil.copytree(tmp_path, tmp_path / ".moved") / next(iter(files))) == before
    write(tmp_path, {last: "VALUE = 2"})
    assert run_file(main).VALUE == 2 and file_digest(main) != before


def test_what_lies_beside_a_file_and_is_not_imported_does_not_count(tmp_path):
    main = write(tmp_path, {"scipy.py": "import json, numpy, scipy\nVALUE = scipy.__version__, json.dumps(numpy.pi)"})
    before = file_digest(main)
    write(tmp_path, {"other.py": "", "json.py": "1 / 0", "numpy/notes.txt": ""})
    assert file_digest(main) == before and run_file(main).VALUE[1].startswith("3.14")


def test_a_module_that_python_has_imported_is_neither_used_nor_replaced(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "utils", pytest)
    assert run_file(write(tmp_path, {"main.py": "from utils import VALUE", "utils.py": "VALUE = 1"})).VALUE == 1
    assert sys.modules["utils"] is pytest


def test_two_folders_keep_their_own_utils_through_workers_edits_and_verify(tmp_path, monkeypatch):
    flags = ["run", *SMALL, "--model", "linear", "--jobs", 1, "--out", tmp_path / "out"]
    for name, answer in (("kept", "labels"), ("edited", "labels + 0")):
        files = {"plugin.py": CONSTANT.format(name=name), "utils.py": f"answer = lambda labels: {answer}"}
        flags += ["--plugin", write(tmp_path / name, files), "--defense", name]
    assert sepbench(*flags).code == 0
    write(tmp_path / "edited", {"utils.py": "answer = lambda labels: labels * 0"})
    assert "changed" in sepbench("verify", tmp_path / "out").out
    assert "1 jobs to run" in sepbench(*flags).err
    risks = results(tmp_path / "out").set_index("defense").risk
    assert risks["kept"] < 0.2 and risks["edited"] == pytest.approx(2 / 3)
    assert sepbench("verify", tmp_path / "out").code == 0

    # Someone who has run the plugins, but not this version of their module.
    monkeypatch.setenv("SEPBENCH_CACHE", str(tmp_path / "cache"))
    write(tmp_path / "edited", {"utils.py": "answer = lambda labels: labels + 0"})
    assert sepbench(*flags[:-8], "--out", tmp_path / "theirs", *flags[-8:]).code == 0
    write(tmp_path / "edited", {"utils.py": "answer = lambda labels: labels * 0"})
    refusal = sepbench("verify", tmp_path / "out").out
    assert refusal.count("you have not run it before") == 1 and "edited/plugin.py" in refusal


def test_a_model_s_key_covers_what_its_file_imports(tmp_path):
    files = {"net.py": "from utils import build", "utils.py": "def build(): pass"}
    before = keys(model=str(write(tmp_path, files)), defense="undefended")
    write(tmp_path, {"utils.py": "def build(): return"})
    after = keys(model=str(tmp_path / "net.py"), defense="undefended")
    assert before[0] != after[0] and before[1] != after[1]


def test_a_key_covers_a_module_that_is_found_on_the_path(tmp_path):
    plugin = write(tmp_path / "here", {"plugin.py": "import far" + CONSTANT.format(name="mine")})
    sys.path.append(str(write(tmp_path / "there", {"far.py": "import deep", "deep.py": "VALUE = 1"}).parent))
    before = keys([plugin], defense=["mine", "undefended"])
    write(tmp_path / "there", {"deep.py": "VALUE = 2"})
    after = keys([plugin], defense=["mine", "undefended"])
    assert [name for name in before[0] if before[0][name] != after[0][name]] == ["mine"] and before[1] == after[1]


@pytest.mark.parametrize(
    ("edited", "rerun", "retrained"),
    [
        ("baselines/kernel/vote.py", {"kernel"}, False),
        ("partition/votes.py", {"cube"}, False),
        ("models/training.py", {"kernel", "cube", "undefended"}, True),
    ],
)
def test_editing_a_built_in_reruns_only_what_uses_it(monkeypatch, edited, rerun, retrained):
    read, defenses = Path.read_bytes, ["kernel", "cube", "undefended"]
    before = keys(defense=defenses, dataset="circles")
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.as_posix().endswith(edited))
    after = keys(defense=defenses, dataset="circles")
    assert {name for name in defenses if before[0][name] != after[0][name]} == rerun
    assert (before[1] != after[1]) == retrained


def test_a_folder_s_digest_follows_names_and_bytes_but_not_hidden_files(tmp_path):
    write(tmp_path, {"cat/1.png": "a", "dog/1.png": "b"})
    digests = [file_digest(tmp_path)]
    write(tmp_path, {".DS_Store": "x", ".git/HEAD": "x"})
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert file_digest(tmp_path) == digests[0]
    (tmp_path / "dog").rename(tmp_path / "fox")
    digests.append(file_digest(tmp_path))
    write(tmp_path, {"fox/1.png": "c"})
    assert len({*digests, file_digest(tmp_path)}) == 3


def test_an_onnx_file_s_digest_covers_the_weights_that_it_keeps_beside_it(tmp_path):
    onnx = pytest.importorskip("onnx")
    import numpy as np

    graph = onnx.helper.make_graph([], "net", [], [], [onnx.numpy_helper.from_array(np.ones(999), "w")])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "net.onnx", save_as_external_data=True, location="w.bin")
    before = file_digest(tmp_path / "net.onnx")
    (tmp_path / "w.bin").write_bytes(bytes(999 * 8))
    assert file_digest(tmp_path / "net.onnx") != before
