"""The published leaderboard is what its CSV files give."""

from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal
from sklearn.datasets import load_wine

from sepbench.contracts.declarations import in_words
from sepbench.contracts.errors import InputError
from sepbench.contracts.task import digest_of
from sepbench.plugins.building import build_task
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Spec
from sepbench.reports.folders.csv_tables import read_tables
from sepbench.reports.folders.merging import open_folder
from sepbench.reports.folders.published import experiments_of
from sepbench.reports.site import write_leaderboard

PUBLISHED = Path(__file__).parents[2] / "leaderboard"


@pytest.fixture(scope="module")
def source():
    return open_folder(PUBLISHED)


def test_the_pages_regenerate_from_the_csv_files(source, tmp_path):
    chapters = write_leaderboard(source.tables, tmp_path, claims=True, plots=False, examples=source.examples)
    # A later release may write the same tables with more columns.
    written = [
        path.relative_to(tmp_path) for path in tmp_path.rglob("[!.]*") if path.is_file() and path.suffix != ".csv"
    ]
    assert {path.name for path in (PUBLISHED / "datasets").iterdir()} < {path.name for path in written}
    assert [path for path in written if (tmp_path / path).read_bytes() != (PUBLISHED / path).read_bytes()] == []
    assert_frame_equal(read_tables(tmp_path).results, source.tables.results)
    figures = {chapter.figure(c, kind) for chapter in chapters for c in chapter.contests for kind in ("pdf", "svg")}
    assert figures == {f"figures/{path.name}" for path in (PUBLISHED / "figures").iterdir()}


def test_every_published_row_is_in_order_and_no_job_failed(source):
    rows = source.tables.results.query("not oblivious")
    assert (rows.separation <= rows.adv_risk).all() and not (rows.adv_risk > rows.adv_risk_certified).any()
    assert set(source.tables.skipped.outcome) == {"not applicable"}


def test_the_datasets_give_the_published_test_points(source):
    rows, registry = source.tables.results, Registry([])
    needs_no_download = rows[~rows.dataset.str.contains("mnist|cifar")]
    for dataset, own in needs_no_download.groupby("dataset"):
        task = build_task(registry.bind("dataset", Spec.parse(dataset)))
        test = task.test
        assert set(own.threat) == {in_words(task)}, dataset
        for n, digest in set(zip(own.n, own.points_digest, strict=True)):
            assert digest_of(test.x[:n], test.y[:n]) == digest, dataset


def test_a_new_defense_enters_the_published_contests():
    (experiment,) = experiments_of(PUBLISHED, {"dataset": ["digits"], "norm": "2", "seeds": 1})
    expected = {"dataset": "digits", "model": "mlp", "norm": "2", "eps": [0.1, 0.25, 0.5, 0.9], "points": 300}
    assert experiment == expected | {"attack": "strong", "seeds": 1, "rejection": "error"}


def test_outside_a_clone_the_name_means_the_installed_tables(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_frame_equal(open_folder(Path("leaderboard")).tables.results, source.tables.results)
    (tmp_path / "leaderboard").mkdir()
    with pytest.raises(InputError, match="holds no records"):
        open_folder(Path("leaderboard"))


def test_examples_from_the_bundled_tables_name_their_columns(source):
    wine = source.tables.results.query("dataset == 'wine'").record
    shown = source.examples[source.examples.record.isin(wine)].to_csv()
    assert load_wine().feature_names[-1] in shown and "feature " not in shown
