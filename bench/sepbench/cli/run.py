"""`sepbench run`."""

import math
import shlex
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console

from sepbench.cli.display import Display
from sepbench.cli.gate import MISSED, Gate
from sepbench.cli.request import Request, checked_device
from sepbench.cli.show import report_on
from sepbench.contracts.errors import InputError
from sepbench.host import provenance, trust
from sepbench.plugins.loading import PluginFile
from sepbench.reports.run import CURVES, claim_folder
from sepbench.reports.text.terminal import print_table
from sepbench.results.store import Store
from sepbench.running.forkserver import local_server
from sepbench.running.plan import Plan
from sepbench.running.publish import publish
from sepbench.running.runner import Resources, Runner, refuse_fatal

_MOST_PROCESSES = 8


def run_command(
    request: Request,
    out: Path,
    device: str,
    processes: int | None,
    scheduler: str | None,
    time_limit_s: float,
    *,
    accuracy: bool = False,
    gate: Gate | None = None,
    proofs: bool = False,
) -> int:
    if not 0 < time_limit_s < math.inf:
        raise InputError(f"time-limit: expected a positive number of seconds, got {time_limit_s}.")
    if proofs and not find_spec("onnx"):
        raise InputError("proofs: they need the ONNX reader. Install it: pip install 'sepbench[onnx]'")
    claim_folder(out)
    display, store = Display(), Store(out)
    if scheduler is None:
        local_server.start()  # Its imports run while the suite is planned.
    time_limit_s = min(time_limit_s, 1e6)
    refuse_fatal(map(PluginFile.read, request.plugins), time_limit_s)
    suite, registry = request.resolve(display.warn)
    gate = gate or Gate()
    gate.refuse_unmeasured(suite)
    plan = Plan(registry, checked_device(device, here=scheduler is None), proofs)
    plan.add_suite(suite)
    for label, task in plan.tasks.items():
        if task.notes:
            display.note("\n  ".join([f"{label}:", *task.notes]))
    for caution in plan.cautions:
        display.warn(caution)
    trust.remember({note.digest for job in plan.jobs.values() for note in job.files if note.role != "dataset"})
    resources = Resources(processes or min(provenance.cores(), _MOST_PROCESSES), scheduler, time_limit_s)
    runner = Runner(plan, store, shlex.join(["sepbench", *sys.argv[1:]]), display, resources)
    # A cluster's or a container's way to say Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            with display.progress:
                runner.run()
        except KeyboardInterrupt:
            publish(store, plan.jobs.values(), accuracy=accuracy)
            display.console.print("Interrupted. The work so far is kept: repeat the command to resume.")
            return 130
        tables = publish(store, plan.jobs.values(), accuracy=accuracy)
    except OSError as error:
        cause = error.strerror or error
        display.console.print(f"error: cannot write to {out}: {cause}. Finished jobs are kept: repeat the command.")
        return 1
    print_table(tables, Console(), accuracy=accuracy)
    own = {key for key, model in plan.models.items() if model.files or plan.tasks[model.dataset].test_only}
    report_on(
        {job.slot for job in plan.jobs.values() if job.model_key in own}, tables, plan.tasks, store, accuracy=accuracy
    )
    curves = "".join(f"{path}, " for path in sorted(out.glob(CURVES)))
    display.console.print(f"Wrote {curves}{out / 'README.md'} and {out / 'results.csv'}")
    if display.failed:
        display.console.print(f"{display.failed} of {len(plan.jobs)} jobs failed. The others' results are kept.")
        return 1
    misses = list(gate.misses(tables))
    for miss in misses:
        display.console.print(f"missed: {miss}")
    return MISSED if misses else 0
