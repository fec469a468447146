import csv
import math
import random
from pathlib import Path

import pandas as pd
import pytest

from sepbench import InputError
from sepbench.reports.folders.csv_tables import read_tables
from sepbench.reports.run import write_run_report
from sepbench.results.tables import COLUMNS, load_tables
from support.report_tables import HOSTILE, hostile_tables, job, result, tables

AWKWARD = ["nan", "None", "007", "1e3", "True", " padded ", "two\nlines", "a\rb", "'quoted", "+1", "-1", "@x", "\t=x"]


def assert_round_trip(original, folder):
    write_run_report(original, folder)
    for name in COLUMNS:
        pd.testing.assert_frame_equal(getattr(read_tables(folder), name), getattr(original, name), check_exact=True)


def test_text_round_trips_and_is_never_a_formula(tmp_path):
    assert_round_trip(hostile_tables(HOSTILE + AWKWARD), tmp_path)
    for name in COLUMNS:
        with (tmp_path / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            assert not [field for row in csv.reader(file) for field in row if field.lstrip()[:1] in tuple("=+-@")]


def test_numbers_round_trip_exactly(tmp_path):
    rng = random.Random(0)
    assert_round_trip(tables([result("a", 3, ratio=rng.random(), excess=-rng.random()) for _ in range(50)]), tmp_path)
    row = next(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert (row["adv_risk"], row["adv_risk_certified"], row["excess"][:3]) == ("0.015", "", "-0.")


def test_empty_tables_round_trip(tmp_path):
    assert_round_trip(tables(), tmp_path)


@pytest.mark.parametrize("contents", [None, b"", b"a,b\n1,2\n", b"\xff\xfe"])
def test_a_missing_or_foreign_file_is_named(tmp_path, contents):
    if contents is not None:
        (tmp_path / "results.csv").write_bytes(contents)
    with pytest.raises(InputError, match=r"results\.csv"):
        read_tables(tmp_path)


def test_the_first_releases_files_open_as_their_records_do():
    folder = Path(__file__).parents[1] / "stored" / "format-1"
    read, derived = read_tables(folder), load_tables([folder])
    columns = ["label", "eps", "adv_risk", "verifier", "rejection", "adversary_version", "proof", "claimed"]
    pd.testing.assert_frame_equal(read.results[columns], derived.results[columns])
    assert read.points.empty


def test_points_round_trip(tmp_path):
    points = [{"point": 0, "index": 7, "lower": 0.1, "upper": math.inf}, {"point": 1, "clean": -1, "upper": 0.0}]
    assert_round_trip(tables(points=[job("a", **point) for point in points]), tmp_path)


def test_a_long_reason_is_cut_short(tmp_path):
    write_run_report(tables(skipped=[job("a", outcome="not applicable", reason="why " * 500_000)]), tmp_path)
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 5000
