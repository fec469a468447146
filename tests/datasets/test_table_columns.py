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
    ("table", "label"),
    [
        ({"height": HEIGHT, "kind": Y}, "kind"),
        ({"Target": Y, "height": HEIGHT, "rooms": ROOMS}, "Target"),
        ({"target": HEIGHT, "kind": Y}, "kind"),
        ({"age": CREDIT.age, "height": HEIGHT, "kind": Y}, "kind"),
        ({"class": Y, "height": HEIGHT}, "class"),
        ({"disorder": np.array(["None", "Apnea"])[Y], "height": HEIGHT}, "disorder"),
        ({"x": HEIGHT, "y": -HEIGHT, "kind": WORDS}, "kind"),
        ({"height": HEIGHT, "kind": WORDS, "remarks": "checked"}, "kind"),
        ({"row": range(40), "kind": WORDS, "height": HEIGHT, "seen": np.array(["1/2/24", "3/4/24"])[Y]}, "kind"),
    ],
)
def test_the_label_is_named_or_the_only_possible_one(load, table, label):
    task = load(table)
    assert task.schema.label == label
    assert f"The label is column {label!r}" in task.notes[0]


@pytest.mark.parametrize("rival", [ROOMS, CREDIT.job, CREDIT.owner, 100 + np.arange(40) // 3 * 7])
@pytest.mark.parametrize("name", ["port", "class"])
def test_of_two_possible_labels_neither_is_guessed(load, name, rival):
    table = {"survived": Y, "height": HEIGHT, name: rival}
    with pytest.raises(InputError, match=f"label=survived if .* label={name} if"):
        load(table)
    assert load(table, ":label=survived").rows.y.tolist() == Y.tolist()


DAYS = pd.Timestamp("2024-01-01 09:30") + pd.to_timedelta(RNG.integers(12, size=40) * 23, "D")
SPELLINGS = "%Y-%m-%d|%Y/%m/%d|%d.%m.%Y|%d.%m.%y|%m/%d/%Y|%m/%d/%y %H:%M|%d-%m-%Y|%d %b %Y|%d-%b-%y|%d%b%Y|%B %d, %Y"
SPELLINGS += "|%a, %d %b %Y|%b-%y|%Y-%m|%m/%Y|%Y-W%W|%Y-%m-%dT%H:%M:%SZ|%Y%m%d|%Y%m%d%H%M%S|%Y%m%dT%H%M|%Y年%m月%d日"
SPELLINGS += "|%d. März %Y"
SERIALS = (DAYS - pd.Timestamp("1899-12-30")).days
NO_FEATURES = [
    ("sample_id", np.arange(40) // 2),
    ("PassengerId", 892 + np.arange(40)),
    ("customerID", RNG.integers(10**6, size=40)),
    ("id", np.r_[0, np.arange(39)]),
    ("X", np.arange(1, 41)),
    ("Policy No.", RNG.integers(10**6, size=40)),
    ("timestamp", 10**9 + np.arange(40) ** 2),
    ("date", SERIALS),
    *(("seen", DAYS.strftime(spelling)) for spelling in SPELLINGS.split("|")),
]


@pytest.mark.parametrize(("name", "values"), NO_FEATURES, ids=[f"{name} {values[0]}" for name, values in NO_FEATURES])
def test_dates_and_identifiers_are_features_only_if_asked_for(load, name, values):
    table = {name: values, "height": HEIGHT, "label": Y}
    task = load(table)
    assert (task.rows.x.tolist(), task.schema.left_out) == (HEIGHT[:, None].tolist(), (name,))
    assert f"Column {name!r} is a" in task.warnings[0]
    assert load(table, f":keep={name}").schema.names == (name, "height")


@pytest.mark.parametrize(
    "values",
    [
        SERIALS,
        10**9 + ROOMS,
        1000 + RNG.permutation(40),
        np.arange(40) ** 2,
        10**8 + RNG.integers(10**8, size=40),
        WORDS,
    ],
)
def test_what_may_be_a_date_an_identifier_or_the_label_again_is_asked_about(load, values):
    table = {"other": values, "height": HEIGHT, "label": Y}
    with pytest.raises(InputError, match=r"ignore=other if .* keep=other if"):
        load(table)
    assert load(table, ":keep=other").schema.names == ("other", "height")
    assert load(table, ":ignore=other").schema.names == ("height",)


def test_ordinary_columns_are_features(load):
    words = {"ages": ["10-14", "5-9", "20-29", "50+"], "month": ["may", "jun", "dec", "dec"], "os": ["1.2.10", "b"] * 2}
    words |= {"grade": ["Junior 1", "Market 2", "Decade 3", "x"], "id_verified": [0, 1, 1, 1], "year": [1999, 2024] * 2}
    table = CREDIT.assign(price=RNG.integers(10**6, size=40), valid=ROOMS, grid=np.sort(HEIGHT), time=ROOMS)
    table = table.assign(**{name: RNG.permutation(values * 10) for name, values in words.items()})
    task = load(table, ":categories=os")
    assert (task.warnings, len(task.schema.names)) == ((), table.shape[1] - 1)


def test_slips_draw_a_warning(load):
    task = load(CREDIT.assign(job=["Chef", *["chef"] * 39], label=[*WORDS[1:], "elm"]))
    assert "both 'Chef' and 'chef'" in task.warnings[0]
    assert "'elm' has a single row" in task.warnings[1]


@pytest.mark.parametrize("scale", ["none", "minmax", "standard"])
def test_test_points_lead_back_to_what_pandas_reads_in_their_rows(load, tmp_path, scale):
    task = load(CREDIT.assign(rate=RNG.normal(size=40), job=" " + CREDIT.job), f":scale={scale}")
    rows = pd.read_csv(tmp_path / "t.csv").iloc[task.index].reset_index(drop=True)
    pd.testing.assert_frame_equal(task.rows_of(task.test.x), rows.drop(columns="label"), check_exact=True)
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
    table = CREDIT.astype({"job": "category", "income": "Int64"}).assign(zone=np.array(["01", "02"])[ROOMS % 2])
    table.to_parquet(tmp_path / "t.parquet")
    task = load_task(f"{tmp_path / 't.parquet'}:test=all,fixed=age+income")
    pd.testing.assert_frame_equal(task.schema.decode(task.test.x), table.drop(columns="label"))
    table.assign(embedding=[[0.5, 1.5]] * 40).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="'embedding' holds lists"):
        load_task(str(tmp_path / "t.parquet"))


@pytest.mark.parametrize(("name", "step"), [("AnnualSalary", 1), ("gehalt", 50)])
def test_sums_of_money_are_not_taken_for_counts_of_days(load, name, step):
    sums = np.random.default_rng(0).integers(37_000 // step, 47_000 // step, 40) * step
    assert load({name: sums, "height": HEIGHT, "label": Y}).schema.names == (name, "height")
