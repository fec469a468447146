"""Data is read for a stored record as its release read it. The digests are those that the releases gave."""

import numpy as np
import pandas as pd
import pytest

from sepbench import InputError, Registry, load_task
from sepbench.contracts.task import digest_of
from sepbench.plugins.former import stored_task
from sepbench.plugins.specs import Spec


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, y = np.random.default_rng(0), np.arange(90) % 2
    passengers = {"PassengerId": np.arange(90), "Survived": y, "Age": (30 + 20 * y + rng.normal(0, 3, 90)).round(1)}
    passengers |= {"day": rng.choice(["2024-01-02", "2024-03-04"], 90), "name": [f"n{i}" for i in range(90)]}
    pd.DataFrame(passengers | {"Embarked": rng.choice(list("SCQ"), 90)}).to_csv("t.csv")
    houses = {"target": y, "row": np.arange(90), "h": rng.normal(size=90).round(2), "rooms": rng.integers(1, 4, 90)}
    pd.DataFrame(houses).to_csv("n.csv", index=False)
    x, x_test = rng.normal(size=(90, 4, 4, 3)), rng.normal(size=(600, 4, 4, 3))
    np.savez("i.npz", x=x, y=y, x_test=x_test, y_test=np.arange(600) // 300)


@pytest.mark.parametrize(
    ("spec", "written_as", "digest"),
    [
        ("t.csv", 2, "3d71676a1a4ea05d"),
        ("n.csv:scale=standard", 2, "74f494668a128e8a"),
        ("n.csv:scale=standard", 1, "f2df2ecc210bc187"),
        ("i.npz", 2, "d6676919d686ef79"),
        ("i.npz", 1, "580a3c7989b79d9c"),
    ],
)
def test_a_record_gets_its_own_test_points(spec, written_as, digest):
    task = stored_task(Registry(), Spec.parse(spec), written_as, 10, digest)
    assert digest_of(task.test.x[:10], task.test.y[:10]) == digest
    assert (task.test_split, task.schema.whole) == ("defined", ())
    assert task.box is None or spec == "t.csv"


def test_todays_reading_is_left_as_it_was():
    stored_task(Registry(), Spec("i.npz"), 2, 10, "")
    for read in (lambda: load_task("i.npz"), lambda: stored_task(Registry(), Spec("i.npz"), 3, 10, "")):
        with pytest.raises(InputError, match="range is unknown"):
            read()
