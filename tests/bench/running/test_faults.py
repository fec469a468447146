"""No finished job is lost, no partial record is read as whole, and the same command finishes the run."""

import errno
import io
import json
import os
import shutil
import signal
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from pandas.testing import assert_frame_equal

from sepbench.results.record import Damaged, Record
from support.command import rates, results, sepbench, stamps, start

GATED = """
import os, pathlib, time, sepbench

@sepbench.defense("gated")
def gated(setting):
    '''Undefended, but it waits while the file $GATE exists, and leaves its process id beside it.'''
    gate = pathlib.Path(os.environ.get("GATE", "no gate"))
    while gate.exists():
        (gate.parent / f"{os.getpid()}.pid").touch()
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
    flags = ["run", "--plugin", plugin, "--dataset", "wine", "--model", "mlp", "--eps", 0.1, "--eps", 0.4]
    for defense in ("ball-carving", "gaussian:sigma=0.3", "gated", "cube:scheme=B"):
        flags += ["--defense", defense]
    return [*flags, "--points", 24]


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
    run = start(*flags, env=gate, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    worker = waiting_worker(tmp_path)
    wait_for(lambda: len(stamps(out)) == 2)
    run.send_signal(sent)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == code
    wait_for(lambda: is_gone(worker))
    finished = stamps(out)
    # What a kill in the middle of a write leaves.
    (out / "records" / ".cut.npz.0.partial").write_bytes(b"PK\x03\x04")
    assert "2 jobs to run, 2 already done" in sepbench(*flags).err
    assert finished.items() <= stamps(out).items()
    assert_frame_equal(rates(out), rates(reference[1]), check_exact=True)


def test_a_killed_worker_is_replaced_and_two_processes_give_the_same_rates(reference, tmp_path, gate):
    run = start(*reference[0], "--jobs", 2, "--out", tmp_path / "out", env=gate)
    waiting_worker(tmp_path).kill()
    (tmp_path / "gate").unlink()
    run.communicate()
    assert run.returncode == 0
    assert_frame_equal(rates(tmp_path / "out"), rates(reference[1]), check_exact=True)


def test_dask_gives_the_same_rates_with_no_shared_files_and_a_worker_killed(reference, tmp_path, gate):
    distributed = pytest.importorskip("distributed")
    shutil.copy(reference[0][2], tmp_path / "shipped.py")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, env={"GATE": gate["GATE"]}, local_directory=tmp_path) as cluster:
        flags = [*command(tmp_path / "shipped.py"), "--scheduler", cluster.scheduler_address]
        run = start(*flags, "--out", tmp_path / "out")
        assert "jobs to run" in run.stderr.readline()
        (tmp_path / "shipped.py").unlink()
        dask_worker = waiting_worker(tmp_path).parent().parent()
        assert dask_worker.pid != run.pid
        dask_worker.kill()
        (tmp_path / "gate").unlink()
        errors = run.communicate()[1]
    assert run.returncode == 0, errors
    assert_frame_equal(rates(tmp_path / "out"), rates(reference[1]), check_exact=True)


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
    runs = [start(*reference[0], "--jobs", 1, "--out", tmp_path) for _ in range(2)]
    assert [(run.communicate(), run.returncode)[1] for run in runs] == [0, 0]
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
import ctypes, os, time, sepbench

sepbench.defense("hangs")(lambda setting: time.sleep(1e6))
sepbench.defense("segfaults")(lambda setting: ctypes.string_at(0))
sepbench.defense("exits")(lambda setting: os._exit(0))
sepbench.defense("garbage")(lambda setting: lambda x: "cat")
sepbench.defense("raises")(lambda setting: 1 / 0)
sepbench.defense("spoils")(lambda setting: (setting.base.source.apply(zero), setting.base)[1])
sepbench.defense("behaves")(lambda setting: setting.base)

def zero(module):
    for parameter in module.parameters():
        parameter.zero_()
"""


def test_an_unruly_plugin_costs_only_its_own_rows(tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    flags = ["run", "--plugin", tmp_path / "unruly.py", "--dataset", "iris", "--model", "linear", "--eps", 0.1]
    flags += ["--attack", "random-search", "--jobs", 1, "--time-limit", 20, "--out", tmp_path / "out"]
    assert sepbench(*flags).code == 1
    reasons = pd.read_csv(tmp_path / "out" / "skipped.csv").set_index("defense").reason
    causes = {"hangs": "time limit", "segfaults": "crashed", "exits": "crashed", "garbage": "str", "raises": "Zero"}
    assert set(reasons.index) == set(causes)
    assert all(cause in reasons[name] for name, cause in causes.items())
    risks = results(tmp_path / "out").set_index("defense").risk
    assert risks["behaves"] < 0.2 < risks["spoils"]
    assert "1 jobs to run" in sepbench(*flags, "--defense", "raises").err, "a failure is never cached"
