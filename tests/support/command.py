"""Runs the `sepbench` command as a user would."""

import contextlib
import io
import signal
import subprocess
import sys
from dataclasses import dataclass
from unittest import mock

import pandas as pd

from sepbench.cli import main

COMMAND = [sys.executable, "-m", "sepbench"]
RATES = ["risk", "adv_risk", "adv_risk_certified", "separation"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def sepbench(*arguments):
    """In this process, which saves importing torch again. Jobs still run in worker processes."""
    out, err, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    argv = ["sepbench", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as exit:
            return Outcome(exit.code or 0, out.getvalue(), err.getvalue())
        finally:
            signal.signal(signal.SIGTERM, handler)
    raise AssertionError("the command did not exit")


def start(*arguments, **options):
    """In a process of its own, to be signalled."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes, **options)


def results(folder):
    return pd.read_csv(folder / "results.csv")


def rates(folder):
    return results(folder)[["dataset", "model", "label", "adversary", "eps", "seed", *RATES]]


def stamps(folder):
    """When each record was written, by its file's name."""
    return {path.name: path.stat().st_mtime_ns for path in (folder / "records").glob("*.npz")}
