"""`sepbench run`."""

import math
import shlex
import signal
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sepbench.cli.request import Request, checked_device
from sepbench.contracts.errors import InputError
from sepbench.host import provenance, trust
from sepbench.reports.terminal import print_table
from sepbench.results.record import Record
from sepbench.results.store import Store
from sepbench.results.tables import COLUMNS
from sepbench.running.plan import Plan
from sepbench.running.publish import publish
from sepbench.running.runner import Resources, Runner

_MOST_PROCESSES = 8


class Display:
    """Shows a run's progress on standard error: bars on a terminal, a line a job in a log."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
        self.progress = Progress(
            *columns, TimeElapsedColumn(), console=self.console, transient=True, disable=not self.console.is_terminal
        )
        self._models = self.progress.add_task("models")
        self._jobs = self.progress.add_task("jobs")
        self.failed = 0

    def planned(self, models: int, jobs: int, cached: int) -> None:
        self.console.print(f"{jobs} jobs to run, {cached} already done.")
        self.progress.update(self._models, total=models)
        self.progress.update(self._jobs, total=jobs)

    def trained(self, title: str) -> None:
        self.progress.advance(self._models)
        self._log(f"model ready: {title}")

    def finished(self, record: Record) -> None:
        header = record.header
        self.progress.advance(self._jobs)
        if header.outcome == "done":
            jobs = self.progress.tasks[self._jobs]
            self._log(f"[{jobs.completed}/{jobs.total}] {header.job.title}")
        else:
            self.failed += header.outcome == "failed"
            self.console.print(f"{header.outcome}: {header.job.title}: {header.reason}")

    def warn(self, message: str) -> None:
        self.console.print(f"warning: {message}", style="yellow")

    def _log(self, line: str) -> None:
        if self.progress.disable:
            self.console.print(line)


def run_command(
    request: Request, out: Path, device: str, processes: int | None, scheduler: str | None, time_limit_s: float
) -> int:
    if not 0 < time_limit_s < math.inf:
        raise InputError(f"time-limit: expected a positive number of seconds, got {time_limit_s}.")
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise InputError(f"--out {out} is not a folder.")
    taken = [name for name in ("README.md", *(f"{table}.csv" for table in COLUMNS)) if (out / name).exists()]
    if taken and not any((out / name).exists() for name in (".lock", "records", "failures")):
        raise InputError(f"--out {out} has a {taken[0]} that a run would replace. Choose another folder.")
    display, store = Display(), Store(out)
    suite, registry = request.resolve(display.warn)
    plan = Plan(registry, checked_device(device, here=scheduler is None))
    plan.add_suite(suite)
    trust.remember({note.digest for job in plan.jobs.values() for note in job.files if note.role != "dataset"})
    resources = Resources(processes or min(provenance.cores(), _MOST_PROCESSES), scheduler, min(time_limit_s, 1e6))
    runner = Runner(plan, store, shlex.join(["sepbench", *sys.argv[1:]]), display, resources)
    # A cluster's or a container's way to say Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            with display.progress:
                runner.run()
        except KeyboardInterrupt:
            publish(store, plan.jobs.values())
            display.console.print("Interrupted. Finished jobs are kept: repeat the command to resume.")
            return 130
        tables = publish(store, plan.jobs.values())
    except OSError as error:
        cause = error.strerror or error
        display.console.print(f"error: cannot write to {out}: {cause}. Finished jobs are kept: repeat the command.")
        return 1
    print_table(tables, Console())
    display.console.print(f"Wrote {out / 'README.md'} and {out / 'results.csv'}")
    if display.failed:
        display.console.print(f"{display.failed} of {len(plan.jobs)} jobs failed. The others' results are kept.")
    return int(display.failed > 0)
