"""Which column is the label, which are features, and what an adversary may do to them."""

import numpy as np
import pandas as pd
import pytest

from sepbench import InputError, limits, load_task

RNG = np.random.default_rng(0)
Y = np.arange(40) % 2
HEIGHT, ROOMS = RNG.normal(size=40).round(2), RNG.integers(1, 5, 40)
WORDS = np.array(["ash", "oak"])[Y]
CREDIT = pd.DataFrame(
    {
        "age": RNG.integers(20, 60, 40),
        "income": np.where(np.arange(40) % 7 == 3, np.nan, RNG.integers(900, 5000, 40)),
        "job": RNG.choice(["chef", "nurse", None], 40),
        "owner": RNG.random(40) < 0.5,
        "label": Y,
    }
)


@pytest.fixture
def load(tmp_path):
    def read(table, options=""):
        pd.DataFrame(table).to_csv(tmp_path / "t.csv", index=False)
        return load_task(f"{tmp_path / 't.csv'}{options}")

    return read


@pytest.mark.parametrize(
    ("table", "label", "doubted"),
    [
        ({"height": HEIGHT, "kind": Y}, "kind", False),
        ({"Target": Y, "height": HEIGHT, "rooms": ROOMS}, "Target", False),
        ({"target": HEIGHT, "kind": Y}, "kind", False),
        ({"target": CREDIT.age, "height": HEIGHT, "kind": Y}, "kind", True),
        ({"class": Y, "height": HEIGHT}, "class", False),
        ({"y": Y, "height": HEIGHT, "rooms": ROOMS}, "y", True),
        ({"class": ROOMS, "height": HEIGHT, "survived": Y}, "survived", True),
        ({"x": HEIGHT, "y": -HEIGHT, "kind": WORDS}, "kind", False),
        ({"kind": WORDS, "height": HEIGHT}, "kind", True),
        ({"kind": WORDS, "age": CREDIT.age}, "kind", True),
        ({"kind": WORDS, "height": HEIGHT, "rooms": ROOMS}, "rooms", True),
        ({"height": HEIGHT, "kind": WORDS, "remarks": "checked"}, "kind", True),
    ],
)
def test_the_label_is_found_and_named(load, table, label, doubted):
    task = load(table)
    assert task.schema.label == label
    assert f"The label is column {label!r}" in task.notes[0]
    assert all(repr(name) in task.notes[1] for name in table if name != label)
    assert any("--label" in warning for warning in task.warnings) == doubted


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [
        ("sample_id", np.arange(40) // 2, True),
        ("X", np.arange(1, 41), True),
        ("case", 1000 + RNG.permutation(40), True),
        ("timestamp", 10**9 + np.arange(40) ** 2, True),
        ("customerID", RNG.integers(10**6, size=40), True),
        ("id", RNG.permutation(40), False),
        ("name", [f"tree {i}" for i in range(40)], False),
        ("planted", pd.date_range("2020", periods=40), False),
    ],
)
def test_identifiers_draw_a_warning(load, name, values, kept):
    table = {name: values, "height": HEIGHT, "label": Y}
    task = load(table)
    assert (name in task.schema.names) == kept
    assert f"Column {name!r} looks like an identifier" in task.warnings[0]
    task = load(table, f":ignore={name}")
    assert (task.warnings, task.rows.x[:, 0].tolist(), task.dimension) == ((), HEIGHT.tolist(), 1)


def test_ordinary_columns_draw_none(load):
    assert load(CREDIT.assign(price=RNG.integers(10**6, size=40), valid=ROOMS, grid=np.sort(HEIGHT))).warnings == ()


def test_a_copy_of_the_label_draws_one(load):
    (warning,) = load({"height": HEIGHT, "target": Y, "target_name": WORDS}).warnings
    assert "'target_name' repeats the label" in warning


def test_slips_draw_one(load):
    task = load(CREDIT.assign(job=["Chef", *["chef"] * 39], label=[*WORDS[1:], "elm"]))
    assert "both 'Chef' and 'chef'" in task.warnings[0]
    assert "'elm' has a single row, on line 41" in task.warnings[1]


@pytest.mark.parametrize("scale", ["none", "minmax", "standard"])
def test_test_points_decode_to_what_pandas_reads_in_their_rows(load, tmp_path, scale):
    task = load(CREDIT, f":scale={scale}")
    rows = pd.read_csv(tmp_path / "t.csv").iloc[task.index].reset_index(drop=True)
    pd.testing.assert_frame_equal(task.schema.decode(task.test.x), rows.iloc[:, :-1], check_dtype=False)
    assert task.test.y.tolist() == rows.label.tolist()


def test_the_box_is_the_threat_in_the_users_units(load):
    task = load(CREDIT.assign(rooms=ROOMS), ":fixed=ROOM*,ranges=age:18..90+income:0..,scale=standard")
    low, high = (task.schema.decode(end) for end in limits(task.rows.x, task.box))
    assert np.allclose(low.age, 18) and np.allclose(high.age, 90)
    assert np.allclose(low.income, CREDIT.income * 0, atol=1e-3, equal_nan=True)
    assert np.array_equal(high.income, CREDIT.income * np.inf, equal_nan=True)
    assert low.rooms.tolist() == high.rooms.tolist() == ROOMS.tolist()
    frozen = task.box.frozen(task.rows.x)
    movable = [name for name, cells in zip(task.schema.feature_names, frozen.T, strict=True) if not cells.all()]
    assert movable == ["age", "income"]
    assert frozen[:, 1].tolist() == CREDIT.income.isna().tolist()


def test_ranges_can_be_the_datas_own(load):
    box = load({"height": HEIGHT, "rooms": ROOMS, "label": Y}, ":ranges=data+rooms:0..9").box
    assert np.allclose([box.low, box.high], [[HEIGHT.min(), 0], [HEIGHT.max(), 9]])


def test_numbers_can_be_declared_categories(load):
    task = load({"doors": ["2", "4", "4", "5more"] * 10, "rooms": ROOMS, "label": Y}, ":categories=doors+rooms")
    assert task.schema.feature_names[1:4] == ("doors=4", "doors=5more", "rooms=1")
    assert task.box.fixed == tuple(range(7))


def test_a_second_file_holds_the_test_rows_in_any_order_of_columns(load, tmp_path):
    CREDIT.iloc[30:, ::-1].to_csv(tmp_path / "test.csv", index=False)
    task, whole = load(CREDIT[:30], f":test={tmp_path / 'test.csv'}"), load(CREDIT, ":test=all")
    assert task.index.tolist() == list(range(10))
    assert task.schema.decode(task.test.x).equals(whole.schema.decode(whole.test.x[30:]))
    assert (len(task.train) + len(task.validation), len(whole.train)) == (30, 0)


def test_parquet_keeps_its_types(tmp_path):
    table = CREDIT.astype({"job": "category", "income": "Int64"}).assign(zone=np.array(["01", "02"])[Y])
    table.to_parquet(tmp_path / "t.parquet")
    task = load_task(f"{tmp_path / 't.parquet'}:test=all,fixed=age+income")
    pd.testing.assert_frame_equal(task.schema.decode(task.test.x), table.drop(columns="label"))
    table.assign(embedding=[[0.5, 1.5]] * 40).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="'embedding' holds lists"):
        load_task(str(tmp_path / "t.parquet"))
