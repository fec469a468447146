"""Shows a run's progress on standard error: bars on a terminal, lines in a log."""

import threading

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from sepbench.host.progress import Log, Status
from sepbench.results.record import Record


class Display:
    """Besides the totals, each job that has run for a while has a bar, or a line now and then."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.progress = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            BarColumn(20),
            TextColumn("{task.fields[state]}", markup=False),
            TimeElapsedColumn(),
            console=self.console,
            transient=True,
            expand=True,
            disable=not self.console.is_terminal,
        )
        self._models = self.progress.add_task("models", state="")
        self._jobs = self.progress.add_task("jobs", state="")
        self._running: dict[str, tuple[TaskID, Log]] = {}
        self._lock = threading.Lock()
        self.failed = 0

    def planned(self, models: int, jobs: int, cached: int) -> None:
        self.console.print(f"{jobs} jobs to run, {cached} already done.")
        self.progress.update(self._models, total=models, state=f"0/{models}")
        self.progress.update(self._jobs, total=jobs, state=f"0/{jobs}")

    def working(self, title: str, status: Status) -> None:
        with self._lock:
            if title not in self._running:
                bar = self.progress.add_task(f"  {title}", total=None, state="")
                self.progress.tasks[-1].start_time = self.progress.get_time() - status.seconds
                self._running[title] = bar, Log(title, self._log)
            bar, log = self._running[title]
            # A bar that is full would stop its clock, and the next stage may be long.
            self.progress.update(bar, total=status.total + 1e-9, completed=status.done, state=status.place)
            log(status)

    def trained(self, title: str, failure: str) -> None:
        self._end(title, self._models)
        if failure:
            self.console.print(f"no model: {title}: {failure}")
        else:
            self._log(f"model ready: {title}")

    def finished(self, record: Record, *, cached: bool = False) -> None:
        header, title = record.header, record.header.job.title
        count = "" if cached else self._end(title, self._jobs)
        if header.outcome != "not applicable" and header.failure:
            self.failed += 1
            self.console.print(f"failed: {title}: {header.failure}")
        elif cached:
            return
        elif header.outcome == "done":
            self._log(f"[{count}] {title}")
        else:
            self.console.print(f"{header.outcome}: {title}: {header.reason}")

    def note(self, message: str) -> None:
        self.console.print(message)

    def warn(self, message: str) -> None:
        self.console.print(f"warning: {message}", style="yellow")

    def _end(self, title: str, among: TaskID) -> str:
        """Take `title`'s bar away, and count it."""
        with self._lock:
            if title in self._running:
                self.progress.remove_task(self._running.pop(title)[0])
            task = self.progress.tasks[among]
            count = f"{task.completed + 1:.0f}/{task.total:.0f}"
            self.progress.update(among, advance=1, state=count)
        return count

    def _log(self, line: str) -> None:
        if self.progress.disable:
            self.console.print(line)
