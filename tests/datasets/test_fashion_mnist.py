"""The real images, against maximum matchings computed independently of this project."""

import math
from dataclasses import replace
from functools import cache

import pytest

from sepbench import estimate_separation, load_task
from sepbench_datasets.sources import SOURCES

SOURCE = SOURCES["fashion-mnist"]
pytestmark = pytest.mark.skipif(
    not SOURCE.installed.is_dir(), reason="Fashion-MNIST is not installed: apt-get install dataset-fashion-mnist"
)


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setitem(SOURCES, "fashion-mnist", replace(SOURCE, url="unused://"))


@cache
def points(options):
    task = load_task(f"fashion-mnist:{options}")
    return task.rows or task.test


def test_the_installed_copy_is_found():
    task = load_task("fashion-mnist")
    assert (len(task.train), len(task.validation), task.shape, task.rows) == (55_000, 5000, (1, 28, 28), None)
    assert task.test.y[:10].tolist() == [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]
    assert task.test.y.bincount().tolist() == [1000] * 10
    assert task.train.x.mean() == pytest.approx(0.286, abs=0.001)


@pytest.mark.parametrize(
    ("classes", "norm", "matchings"),
    [
        ("3+7", 2.0, {2: 0, 2.5: 7, 3: 27, 4: 151, 5: 366}),
        ("0+6", 2.0, {1: 1, 1.5: 46, 2: 170, 2.5: 363, 3: 560, 5: 1000}),
        ("0+6", math.inf, {0.21: 7, 0.31: 147, 0.41: 622}),
    ],
)
def test_separation_of_the_test_split(classes, norm, matchings):
    rows = points(f"classes={classes}")
    assert {eps: round(estimate_separation(rows.x, rows.y, eps, norm).lower * 2000) for eps in matchings} == matchings


@pytest.mark.parametrize(
    ("classes", "eps", "share"),
    [
        ("3+7", 3, 0.0145),
        ("3+7", 4, 0.0838),
        ("3+7", 5, 0.1968),
        ("0+6", 2.5, 0.2013),
        ("0+6", 4, 0.4309),
        ("0+6", 4.6, 0.4981),
    ],
)
def test_separation_of_the_training_split(classes, eps, share):
    rows = points(f"classes={classes},split=train,per_class=5000")
    assert estimate_separation(rows.x, rows.y, eps).lower == pytest.approx(share, abs=1e-9)
