"""One instance in a process of its own, which is killed at its limit of time or memory."""

import multiprocessing
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from sepbench_verifiers.competition.answers import Answer
from sepbench_verifiers.competition.files import BadInstance, first_line

PRELOADED = ["sepbench_verifiers.competition.solving", "onnx", "onnxruntime", "vnnlib"]
SPARE_S = 0.25
"""Kept back from a time limit, for writing the result and exiting."""
MOST_START_S = 2.0
POLL_S = 0.05


@dataclass(frozen=True)
class Instance:
    network: Path
    property: Path
    limit: float
    """Seconds."""


@dataclass(frozen=True)
class Means:
    """What each attempt may use, and whether it writes a proof."""

    threads: int
    gigabytes: float
    device: str
    proofs: bool


class Attempt:
    """Begins at once. `start` is when its clock began, if earlier than now."""

    def __init__(self, instance: Instance, means: Means, method: str, start: float | None = None) -> None:
        context = multiprocessing.get_context(method)
        self.instance, self.means, self.start = instance, means, start or time.monotonic()
        self.deadline = self.start + instance.limit - min(SPARE_S, instance.limit / 10)
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(instance, means, self.deadline, theirs), daemon=True)  # type: ignore[attr-defined]
        self.process.start()
        theirs.close()

    def poll(self) -> Answer | BadInstance | None:
        """None while it is at work and within its limits."""
        if self.pipe.poll():
            try:
                return self.pipe.recv()  # type: ignore[no-any-return]
            except (EOFError, OSError):
                self.process.join()
                return Answer("unknown", reason=f"its process ended with status {self.process.exitcode}")
        if time.monotonic() > self.deadline:
            return Answer("timeout")
        with suppress(psutil.Error):
            if psutil.Process(self.process.pid).memory_info().rss > self.means.gigabytes * 1e9:
                return Answer("unknown", reason=f"it needed more than {self.means.gigabytes:g} GB; see --memory")
        return None

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def alone(instance: Instance, means: Means) -> Answer | BadInstance:
    """Its clock began when this process did, which has been busy ever since, unless a program calls the command."""
    attempt = Attempt(instance, means, "spawn", time.monotonic() - min(time.process_time(), MOST_START_S))
    try:
        while (answer := attempt.poll()) is None:
            attempt.pipe.poll(POLL_S)
        return answer
    finally:
        attempt.end()


def in_turn(
    instances: Iterable[Instance], means: Means, jobs: int
) -> Iterator[tuple[Instance, Answer | BadInstance, float]]:
    """Each instance with its answer and seconds, as they finish. The libraries are imported once, off the clocks."""
    waiting, running = list(instances)[::-1], list[Attempt]()
    if waiting:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        (first := context.Process()).start()
        first.join()
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                running.append(Attempt(waiting.pop(), means, "forkserver"))
            wait([each.pipe for each in running], POLL_S)
            ended = [(each, answer, time.monotonic() - each.start) for each in running if (answer := each.poll())]
            for attempt, answer, seconds in ended:
                attempt.end()
                running.remove(attempt)
                yield attempt.instance, answer, seconds
    finally:
        for attempt in running:
            attempt.end()


def _work(instance: Instance, means: Means, deadline: float, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    import torch

    from sepbench.host.arithmetic import keep_plain
    from sepbench_verifiers.competition.solving import solve

    torch.set_num_threads(means.threads)
    keep_plain()
    try:
        pipe.send(solve(instance.network, instance.property, deadline, device=means.device, proofs=means.proofs))
    except BadInstance as error:
        pipe.send(error)
    except Exception as error:
        pipe.send(Answer("unknown", reason=f"the verifier failed ({type(error).__name__}: {first_line(error)})"))
