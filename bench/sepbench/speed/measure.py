"""Stopwatches, and what a measurement reports."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sepbench.contracts.errors import NotApplicable

Result = TypeVar("Result")


@dataclass(frozen=True)
class Comparison:
    """Seconds for the same `work`, ours and the peer's. `agreement` compares the answers."""

    work: str
    peer: str
    ours_s: float
    peer_s: float
    target: float | None
    agreement: str
    agrees: bool

    @property
    def ratio(self) -> float:
        return self.peer_s / self.ours_s


@dataclass(frozen=True)
class Cost:
    """The wall time of a whole command, and the peak memory of its largest process."""

    work: str
    seconds: float
    gigabytes: float


def timed(work: Callable[[], Result], repeats: int = 1) -> tuple[float, Result]:
    """The shortest of `repeats` wall times, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


# A child's peak memory starts from its parent's, so a small process stands between this one and the command.
_LAUNCH = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def command_cost(work: str, *arguments: str | os.PathLike[str]) -> Cost:
    """Run `sepbench` with `arguments` in a process of its own."""
    command = [sys.executable, "-c", _LAUNCH, sys.executable, "-m", "sepbench", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise NotApplicable(done.stderr.strip().splitlines()[-1])
    seconds, peak = map(float, done.stdout.split())
    return Cost(work, seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)


def run_cost(work: str, *arguments: str) -> Cost:
    """The cost of `sepbench run` into an empty folder."""
    with tempfile.TemporaryDirectory() as out:
        return command_cost(work, "run", *arguments, "--out", out)
