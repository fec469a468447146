"""Brings a folder's tables up to date with its records."""

from collections import Counter
from collections.abc import Iterable

from sepbench.reports.run import write_run_report
from sepbench.results.header import Job
from sepbench.results.store import Store
from sepbench.results.tables import Tables, row_owners, tables_of


def publish(store: Store, jobs: Iterable[Job], *, accuracy: bool = False) -> Tables:
    """Write the tables of the whole folder, in which `jobs` outrank earlier runs. Returns the tables of `jobs`."""
    keys = {job.key for job in jobs}
    with store.locked():
        records = store.read().records
        latest = {record.header.job.key: record for record in records if record.header.job.key in keys}
        owned = Counter(record.header.job.key for record, _ in row_owners(records).values())
        # A record reused from an earlier run may have been outranked since.
        outranked = [record for key, record in latest.items() if owned[key] < len(record.header.job.eps)]
        if outranked and any(record.header.job.key not in keys for record in records):
            for record in outranked:
                store.write(record)
            records = store.read().records
        write_run_report(tables_of(records), store.folder, accuracy=accuracy)
    return tables_of([record for record in records if record.header.job.key in keys])
