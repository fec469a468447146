"""What a released version stored opens, whole, in this one. Never regenerate these folders."""

from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from sepbench.results.archive import FORMAT
from sepbench.results.tables import load_tables
from support.command import RATES, results, sepbench


@pytest.mark.parametrize("version", range(1, FORMAT))
def test_a_stored_run_gives_its_tables_and_verifies(version):
    folder = Path(__file__).parent / "stored" / f"format-{version}"
    columns = ["label", "adversary", "eps", "status", *RATES]
    assert_frame_equal(load_tables([folder]).results[columns], results(folder)[columns])
    outcome = sepbench("verify", folder)
    assert outcome.code == 0, outcome.out
