"""No finished job is lost, no partial record is read as whole, and the same command finishes the run."""

import errno
import io
import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest
from pandas.testing import assert_frame_equal

from sepbench.results.archive import Damaged
from sepbench.results.record import Record
from support.command import rates, results, sepbench, stamps, start

GATED = """
import os, pathlib, re, time, sepbench

@sepbench.defense("gated")
def gated(setting):
    '''Undefended, but it waits while the file $GATE exists, and leaves its process id beside it.'''
    gate = pathlib.Path(os.environ.get("GATE", "no gate"))
    while gate.exists():
        (gate.parent / f"{os.getpid()}.pid").touch()
        if gate.read_text() == "hold the GIL":
            re.match(r"(a+)+$", "a" * 60 + "b")
        sepbench.checkpoint()
        time.sleep(0.05)
    return setting.base
"""


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def waiting_worker(folder):
    return psutil.Process(int(wait_for(lambda: next(folder.glob("*.pid"), None)).stem))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def command(plugin):
    flags = ["run", "--plugin", plugin, "--dataset", "wine", "--model", "mlp", "--eps", 0.3]
    for defense in ("ball-carving:diameter=2", "gaussian:sigma=0.3,n=200", "gated", "cube:scheme=B,diameter=2"):
        flags += ["--defense", defense]
    return [*flags, "--points", 24, "--attack", "random-search", "--attack", "line-search"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The command, and the folder that it leaves when nothing goes wrong in its one process."""
    folder = tmp_path_factory.mktemp("reference")
    (folder / "gated.py").write_text(GATED)
    assert sepbench(*command(folder / "gated.py"), "--jobs", 1, "--out", folder / "out").code == 0
    return command(folder / "gated.py"), folder / "out"


@pytest.fixture
def gate(tmp_path):
    (tmp_path / "gate").touch()
    yield os.environ | {"GATE": str(tmp_path / "gate")}
    (tmp_path / "gate").unlink(missing_ok=True)


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_stopped_run_resumes(reference, tmp_path, gate, sent, code):
    flags, out = [*reference[0], "--jobs", 1, "--out", tmp_path / "out"], tmp_path / "out"
    (tmp_path / "gate").write_text("hold the GIL")
    run = start(*flags, env=gate, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    worker = waiting_worker(tmp_path)
    wait_for(lambda: len(stamps(out)) == 2)
    family = psutil.Process(run.pid).children(recursive=True)
    assert worker in family
    run.send_signal(sent)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == code
    wait_for(lambda: all(map(is_gone, family)))
    finished = stamps(out)
    # What a kill in the middle of a write leaves.
    (out / "records" / ".cut.npz.0.partial").write_bytes(b"PK\x03\x04")
    assert "2 jobs to run, 2 already done" in sepbench(*flags).err
    assert finished.items() <= stamps(out).items()
    assert_frame_equal(rates(out), rates(reference[1]), check_exact=True)


def test_a_killed_worker_is_replaced(reference, tmp_path, gate, monkeypatch):
    def kill():
        waiting_worker(tmp_path).kill()
        (tmp_path / "gate").unlink()

    monkeypatch.setenv("GATE", gate["GATE"])
    with ThreadPoolExecutor() as threads:
        killed = threads.submit(kill)
        assert sepbench(*reference[0], "--jobs", 2, "--out", tmp_path / "out").code == 0
    killed.result()
    assert_frame_equal(rates(tmp_path / "out"), rates(reference[1]), check_exact=True)


def test_one_process_and_two_give_the_same_rates_under_the_strong_adversary(reference, tmp_path):
    flags = reference[0][: reference[0].index("--attack")]
    assert [sepbench(*flags, "--jobs", n, "--out", tmp_path / str(n)).code for n in (1, 2)] == [0, 0]
    assert_frame_equal(rates(tmp_path / "1"), rates(tmp_path / "2"), check_exact=True)


def test_dask_needs_no_shared_files_survives_a_killed_worker_and_cleans_up_after_a_killed_client(
    reference, tmp_path, gate
):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "shipped.py").write_text("import beside" + GATED)
    (tmp_path / "code" / "beside.py").touch()
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}

    def kill_the_dask_worker():
        worker = waiting_worker(tmp_path)
        shutil.rmtree(tmp_path / "code")
        worker.parent().parent().kill()
        (tmp_path / "gate").unlink()

    with distributed.LocalCluster(**options, env={"GATE": gate["GATE"]}, local_directory=tmp_path) as cluster:
        flags = ["--scheduler", cluster.scheduler_address, "--out"]
        with ThreadPoolExecutor() as threads:
            killed = threads.submit(kill_the_dask_worker)
            outcome = sepbench(*command(tmp_path / "code" / "shipped.py"), *flags, tmp_path / "out")
        killed.result()
        assert outcome.code == 0, outcome.err
        assert_frame_equal(rates(tmp_path / "out"), rates(reference[1]), check_exact=True)

        for file in tmp_path.glob("*.pid"):
            file.unlink()
        (tmp_path / "gate").touch()
        run = start(*reference[0], *flags, tmp_path / "killed")
        dask_worker = waiting_worker(tmp_path).parent().parent()
        run.kill()
        run.communicate()
        wait_for(lambda: not dask_worker.children())


def test_a_full_disk(reference, tmp_path, monkeypatch):
    flags, sync = [*reference[0], "--jobs", 1, "--out", tmp_path], os.fsync

    def fills_up(descriptor):
        if len(stamps(tmp_path)) == 2:
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills_up)
        outcome = sepbench(*flags)
    assert outcome.code == 1 and "No space left" in outcome.err
    assert len(list((tmp_path / "records").iterdir())) == 2
    assert "2 jobs to run" in sepbench(*flags).err
    assert_frame_equal(rates(tmp_path), rates(reference[1]), check_exact=True)


def test_two_runs_into_one_folder(reference, tmp_path):
    other = start(*reference[0], "--jobs", 1, "--out", tmp_path)
    assert "4 jobs to run" in other.stderr.readline()
    assert sepbench(*reference[0], "--jobs", 1, "--out", tmp_path).code == 0
    assert (other.communicate(), other.returncode)[1] == 0
    assert_frame_equal(rates(tmp_path), rates(reference[1]), check_exact=True)
    assert sepbench("verify", tmp_path).code == 0


def test_damaged_files_are_named_and_recomputed(reference, tmp_path):
    out = shutil.copytree(reference[1], tmp_path / "out")
    victims = [next((out / name).iterdir()) for name in ("records", "models")]
    for victim in victims:
        victim.write_bytes(victim.read_bytes()[:-40])
    assert victims[0].name in sepbench("leaderboard", out, "--out", tmp_path / "site").err
    outcome = sepbench(*reference[0], "--out", out)
    assert outcome.code == 0 and "1 jobs to run" in outcome.err
    assert all(victim.name in outcome.err for victim in victims)
    assert_frame_equal(rates(out), rates(reference[1]), check_exact=True)


def test_no_prefix_of_a_record_reads_as_whole(reference):
    data = next((reference[1] / "records").iterdir()).read_bytes()
    for size in [*range(0, len(data), 53), len(data) - 1]:
        with pytest.raises(Damaged):
            Record.decode(data[:size], "cut")


def test_no_flipped_bit_changes_a_record_unnoticed(reference):
    data = next((reference[1] / "records").iterdir()).read_bytes()
    whole, noticed = Record.decode(data, "whole"), 0
    for at in range(0, len(data), 11):
        try:
            read = Record.decode(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "flipped")
        except Damaged:
            noticed += 1
        else:
            assert read.header == whole.header
            np.testing.assert_equal(read.arrays, whole.arrays)
    assert noticed


def test_a_newer_record_is_refused_and_left_alone(reference, tmp_path):
    out = shutil.copytree(reference[1], tmp_path / "out")
    victim, buffer = next((out / "records").iterdir()), io.BytesIO()
    np.savez(buffer, header=np.frombuffer(json.dumps({"format": 99}).encode(), np.uint8))
    victim.write_bytes(buffer.getvalue())
    for arguments in ([*reference[0], "--out", out], ["verify", out], ["leaderboard", out, "--out", tmp_path / "x"]):
        outcome = sepbench(*arguments)
        assert outcome.code == 2 and victim.name in outcome.err and "format 99" in outcome.err
    assert victim.read_bytes() == buffer.getvalue()


UNRULY = """
import ctypes, os, sepbench

sepbench.defense("rambles")(lambda setting: refuse("no " * 10**6))
sepbench.defense("rambles-later")(lambda setting: lambda x: refuse("\\udc80" * 10**6))
sepbench.defense("segfaults")(lambda setting: ctypes.string_at(0))
sepbench.defense("exits")(lambda setting: os._exit(0))
sepbench.defense("garbage")(lambda setting: lambda x: "cat")
sepbench.defense("raises")(lambda setting: 1 / 0)
sepbench.defense("spoils")(lambda setting: (setting.base.source.apply(zero), setting.base)[1])
sepbench.defense("behaves")(lambda setting: setting.base)

def refuse(reason):
    raise sepbench.NotApplicable(reason)

def zero(module):
    for parameter in module.parameters():
        parameter.zero_()
"""


def test_an_unruly_plugin_costs_only_its_own_rows(tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    flags = ["run", "--plugin", tmp_path / "unruly.py", "--dataset", "iris", "--model", "linear", "--eps", 0.1]
    flags += ["--attack", "random-search", "--jobs", 1, "--out", tmp_path / "out"]
    assert sepbench(*flags).code == 1
    reasons = pd.read_csv(tmp_path / "out" / "skipped.csv").set_index("defense").reason
    causes = {"segfaults": "crashed", "exits": "crashed", "garbage": "str", "raises": "Zero"}
    causes |= {"rambles": "no no", "rambles-later": "udc80"}
    assert set(reasons.index) == set(causes)
    assert all(cause in reasons[name] for name, cause in causes.items())
    assert (tmp_path / "out" / "README.md").stat().st_size < 20_000
    risks = results(tmp_path / "out").set_index("defense").risk
    assert risks["behaves"] < 0.2 < risks["spoils"]
    assert "1 jobs to run" in sepbench(*flags, "--defense", "raises").err, "a failure is never cached"


STUCK = """
import re, torch, sepbench

sepbench.model("instant")(lambda training: torch.nn.Linear(4, 3))
sepbench.defense("stuck")(lambda setting: re.match(r"(a+)+$", "a" * 60 + "b"))
"""


def test_the_time_limit_stops_a_plugin_that_holds_the_gil(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    flags = ["--plugin", tmp_path / "stuck.py", "--dataset", "iris", "--model", "instant", "--defense", "stuck"]
    outcome = sepbench("run", *flags, "--eps", 0.1, "--time-limit", 3, "--out", tmp_path / "out")
    assert outcome.code == 1 and "seed 0: it passed the time limit of 3 s" in outcome.err


@pytest.mark.parametrize(
    "line", ["os._exit(0)", "ctypes.CDLL(None).exit(0)", "os.kill(os.getpid(), 15)", "time.sleep(1e6)"]
)
def test_a_file_that_ends_or_stalls_its_process_on_import_is_named(tmp_path, line):
    (tmp_path / "fatal.py").write_text(f"import ctypes, os, time\n{line}")
    outcome = sepbench("run", "--plugin", tmp_path / "fatal.py", "--time-limit", 0.5, "--out", tmp_path / "out")
    assert outcome.code == 2 and "fatal.py cannot be loaded" in outcome.err


@pytest.mark.parametrize("line", ["os._exit(0)", "sys.exit(0)"])
def test_no_command_ends_in_silence_because_a_plugin_exits(tmp_path, line):
    (tmp_path / "early.py").write_text(f"import os, sys\n{line}")
    (tmp_path / "late.py").write_text(f"import os, sys, sepbench\nsepbench.dataset('late')(lambda generator: {line})")
    listed = sepbench("list", "--plugin", tmp_path / "early.py")
    assert "early.py" in listed.out + listed.err
    outcome = sepbench("separation", "late", "--plugin", tmp_path / "late.py", "--eps", 1)
    assert outcome.code == 2 and "late.py:2 tried to end the process" in outcome.err
