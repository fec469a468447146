import math

import numpy as np
import pandas as pd
import pytest
import torch

from sepbench import Box, InputError, limits
from sepbench.contracts.schema import Schema

TABLE = pd.DataFrame(
    {
        "age": [20, 30, 50],
        "job": ["chef", None, "nurse"],
        "income": [1.5, np.nan, 4.0],
        "owner": [True, False, True],
        "grade": pd.Categorical([3, 1, 3], categories=[3, 2, 1]),
        "insured": [True, np.nan, False],
    }
)
FEATURES = [
    [20, 1, 0, 1.5, 1, 1, 0, 0, 1, 0, 0],
    [30, 0, 0, 1.5, 0, 0, 0, 1, 0, 1, 1],
    [50, 0, 1, 4.0, 1, 1, 0, 0, 0, 0, 0],
]


def test_features_are_found_by_name_and_hold_no_nan():
    schema = Schema.of(TABLE)
    assert schema.encode(TABLE.iloc[:, ::-1]).tolist() == FEATURES
    assert schema.feature_names[:4] == ("age", "job=chef", "job=nurse", "income")
    assert schema.feature_names[-2:] == ("income is missing", "insured is missing")


@pytest.mark.parametrize("table", [TABLE, TABLE.convert_dtypes()], ids=["numpy", "nullable"])
@pytest.mark.parametrize("how", ["minmax", "standard"])
def test_the_table_comes_back_in_its_own_units_and_dtypes(table, how):
    schema = Schema.of(table, fixed=["age"]).scaled(how, np.array(FEATURES))
    x = torch.from_numpy(schema.encode(table)).float()
    pd.testing.assert_frame_equal(schema.decode(x), table.astype({"income": float}))
    assert torch.allclose(schema.values(x), torch.tensor(FEATURES)[:, :-2])


def test_undoing_the_scaling_gives_the_very_values_that_were_written():
    values = np.random.default_rng(0).normal(50, 20, (200, 3)) * [1, 100, 1] // 1 / [1, 100, 1000]
    schema = Schema().scaled("standard", values)
    x = torch.from_numpy(schema.scale(values)).float()
    assert np.array_equal(schema.written(x), values)
    assert np.allclose(schema.written(x + 1e-4), values + 1e-4 * values.std(0), rtol=0, atol=1e-5)


def test_an_adversary_may_move_only_the_numbers_that_are_there():
    schema = Schema.of(TABLE).scaled("minmax", np.array(FEATURES))
    x = torch.from_numpy(schema.encode(TABLE)).float()
    low, high = limits(x, schema.box({"age": (5, math.inf)}, within=Box(-9, 9)))
    assert (low < high).nonzero().tolist() == [[0, 0], [0, 3], [1, 0], [2, 0], [2, 3]]
    assert (low[0, 0], high[0, 0], low[0, 3]) == (-0.5, 9, -9)
    assert Schema.of(TABLE[["age"]]).box() is None


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"age": "Age"}), "no column 'age'. Did you mean 'Age'"),
        (TABLE.assign(job="pilot"), "'pilot' is a new category"),
        (TABLE.assign(age=np.nan), "column 'age': row 0 is missing"),
    ],
)
def test_what_has_no_features_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        Schema.of(TABLE).encode(table)
