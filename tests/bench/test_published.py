"""The published leaderboard is what its CSV files give."""

from pathlib import Path

from sepbench.reports.csv_tables import read_tables
from sepbench.reports.site import write_leaderboard

PUBLISHED = Path(__file__).parents[2] / "leaderboard"


def test_the_pages_regenerate_from_the_csv_files(tmp_path):
    write_leaderboard(read_tables(PUBLISHED), tmp_path, claims=True, plots=False)
    written = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".csv"]
    assert {path.name for path in (PUBLISHED / "datasets").iterdir()} < {path.name for path in written}
    assert [path for path in written if (tmp_path / path).read_bytes() != (PUBLISHED / path).read_bytes()] == []


def test_every_published_row_is_in_order_and_no_job_failed():
    tables = read_tables(PUBLISHED)
    rows = tables.results.query("not oblivious")
    assert (rows.separation <= rows.adv_risk).all() and not (rows.adv_risk > rows.adv_risk_certified).any()
    assert set(tables.skipped.outcome) == {"not applicable"}
