"""`sepbench verify`."""

from pathlib import Path

from rich.console import Console
from rich.progress import track

from sepbench import __version__
from sepbench.cli.request import checked_device
from sepbench.host import provenance
from sepbench.results.store import Store
from sepbench.results.tables import row_owners, tables_of
from sepbench.verify.reports import table_discrepancies
from sepbench.verify.sharing import Checker


def verify_command(folder: Path, plugins: list[Path], device: str, *, trust: bool, processes: int | None = None) -> int:
    store, console = Store(folder), Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    contents = store.read_existing()
    checker = Checker(folder, tuple(plugins), checked_device(device), trust)
    shown = {id(record): record for record, _ in row_owners(contents.records).values() if record.header.score}
    records = sorted(
        shown.values(), key=lambda record: (record.header.job.identity.dataset, record.header.job.model_key)
    )
    problems = 0

    def report(message: str) -> None:
        nonlocal problems
        problems += 1
        print(f"mismatch: {message}", flush=True)

    for message in contents.damaged:
        report(message)
    found = zip(records, checker.complaints(records, processes or min(provenance.cores(), 8)), strict=True)
    bar = track(found, "records", len(records), console=console, transient=True, disable=not console.is_terminal)
    for number, (record, complaints) in enumerate(bar, 1):
        if not console.is_terminal:
            console.print(f"[{number}/{len(records)}] {record.header.job.title}")
        for message in complaints:
            report(f"{record.header.job.title} ({store.path_of(record.header.job).name}): {message}")
    same_release = all(record.header.origin.version == __version__ for record in contents.records)
    try:
        for message in table_discrepancies(tables_of(contents.records), folder, same_release=same_release):
            report(message)
    except (IndexError, KeyError, ValueError) as error:
        report(f"the tables cannot be recomputed from these records: {error}")
    witnesses = sum(len(record.arrays.get("witness", ())) for record in records)
    print(
        f"{problems} mismatches."
        if problems
        else f"Verified {len(records)} records, {witnesses:,} witnesses and the tables."
    )
    return int(problems > 0)
