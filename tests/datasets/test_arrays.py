"""What holds of a user's arrays by every route: the box of images, the rows themselves, and honest splits."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from torch import nn

import sepbench
from sepbench import Box, InputError, Task, limits
from sepbench.api.data import task_of

RNG = np.random.default_rng(0)
Y = np.arange(40) % 2
PIXELS = RNG.integers(256, size=(40, 3, 4, 5), dtype=np.uint8)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
NORMALISED = ((PIXELS / 255 - MEAN[:, None, None]) / STD[:, None, None]).astype(np.float32)


@pytest.fixture(params=["evaluate", "from_arrays", "npz"])
def route(request, tmp_path):
    def through_a_file(x, **options):
        np.savez(tmp_path / "d.npz", x_test=x, y_test=Y)
        texts = (f"{key}={'+'.join(map(str, np.ravel(value)))}" for key, value in options.items())
        return sepbench.load_task(f"{tmp_path / 'd.npz'}:{','.join(texts)}")

    return {
        "evaluate": lambda x, **options: task_of(x, Y, **options),
        "from_arrays": lambda x, **options: Task.from_arrays(x_test=x, y_test=Y, **options),
        "npz": through_a_file,
    }[request.param]


def test_images_get_their_pixels_box(route):
    for x, box in (
        (PIXELS, Box(0, 255)),
        (PIXELS[:, 0].astype(float), Box(0, 255)),
        (np.moveaxis(PIXELS, 1, -1) / 300, Box(0, 1)),
        (PIXELS.reshape(40, -1) / 255, None),
        (RNG.normal(size=(40, 6, 4)), None),  # Sequences.
    ):
        assert route(x).box == box
    assert route(PIXELS, box="none").box is None
    assert task_of(PIXELS, Y, box=(-np.inf, np.inf)).box is None


def test_other_images_need_their_box_or_their_normalisation(route):
    for x in (NORMALISED, NORMALISED[:, 0] // 0.25 / 4, PIXELS + 0.5):
        with pytest.raises(InputError, match=r"mean= and std=.* box="):
            route(x)
    assert route(NORMALISED, box=(-3, 3)).box == Box(-3, 3)
    with pytest.raises(InputError, match=r"would span \[-0.5"):
        route(NORMALISED, mean=0.5, std=0.5)


@pytest.mark.parametrize("last", [False, True])
def test_normalised_images_become_pixels_and_lead_back(route, last):
    x = np.moveaxis(NORMALISED, 1, -1) if last else NORMALISED
    task = route(x, mean=MEAN, std=STD)
    pixels = np.moveaxis(PIXELS, 1, -1) if task.shape[-1] == 3 else PIXELS
    assert np.allclose(task.test.x, pixels.reshape(40, -1) / 255, atol=1e-6)
    assert (task.box, "pixel values" in task.units) == (Box(0, 1), True)
    rows = task.rows_of(task.test.x)
    assert np.array_equal(rows, x) and rows.dtype == np.float32


def test_eps_is_in_pixels_and_pixels_stay_in_their_range():
    """Class 1 wins once 0.25 of brightness is added to black, or 0.75 is taken from white; black gets no darker."""
    x, layer = torch.zeros(4, 1, 2, 2), nn.Linear(4, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, -50, 0, 0]]), torch.tensor([-0.25])
    x[2:, 0, 0, 0] = 0.5

    class Normalised(nn.Module):
        def forward(self, z):
            return nn.functional.pad(layer((z * 0.2 + 0.45).flatten(1)), (1, 0))

    options = {"eps": [0.2, 0.3], "norm": "inf", "attacks": "apgd", "verifiers": "none"}
    rows = sepbench.evaluate(Normalised(), (x - 0.45) / 0.2, [0, 0, 1, 1], mean=0.45, std=0.2, **options)
    assert rows.adv_risk.tolist() == [0.5, 1.0]


def test_the_default_box_is_scaled_with_the_images(tmp_path):
    np.savez(tmp_path / "d.npz", x=PIXELS, y=Y)
    task = sepbench.load_task(f"{tmp_path / 'd.npz'}:scale=standard")
    low, high = (task.schema.unscale(end) for end in limits(task.test.x, task.box))
    assert np.allclose(low, 0, atol=1e-3) and np.allclose(high, 255)


def test_cells_that_did_not_move_keep_their_float64_values(route):
    x = np.column_stack([RNG.normal(size=(40, 2)), 1e9 + np.arange(40)])
    task = route(x)
    assert np.array_equal(task.rows_of(task.test.x), x)
    moved = task.test.x + torch.tensor([0.5, 0, 0])
    assert np.array_equal(task.rows_of(moved)[:, :2], np.column_stack([moved[:, 0], x[:, 1]]))
    assert np.array_equal(task.rows_of(moved, torch.arange(40))[:, 1:], x[:, 1:])
    assert task.schema.whole == (2,)


def test_a_missing_cell_of_an_array_stays_missing(route):
    x = np.where(RNG.random((40, 3)) < [0, 0.3, 0.3], np.nan, RNG.normal(size=(40, 3)))
    task = route(x)
    low, high = limits(task.test.x, task.box)
    assert np.array_equal((low == high)[:, :3], np.isnan(x))
    assert np.array_equal(task.rows_of(task.test.x), x, equal_nan=True)


def test_a_model_that_takes_missing_cells_is_scored_on_them():
    x = np.where(RNG.random((300, 2)) < 0.3, np.nan, RNG.normal(size=(300, 2)))
    y = np.isnan(x[:, 0]) ^ (RNG.random(300) < 0.2)
    model = HistGradientBoostingClassifier(max_iter=10).fit(x[:260], y[:260])
    row = sepbench.evaluate(model, x[260:], y[260:], eps=0.01, attacks="known-errors", verifiers="none").iloc[0]
    assert row.risk == pytest.approx(1 - model.score(x[260:], y[260:]))


def test_a_tables_own_blanks_and_integers_come_back():
    table = pd.DataFrame({"job": pd.Series(["chef", None] * 20, dtype=object), "n": Y.astype(np.uint8)})
    task = Task.from_arrays(table[:30], Y[:30], table.iloc[30:, ::-1], Y[30:])
    pd.testing.assert_frame_equal(task.rows_of(task.test.x), table[30:].reset_index(drop=True))
    task = task_of(table, Y)
    pd.testing.assert_frame_equal(task.rows_of(task.test.x), table)
    assert task.rows_of(task.test.x).job[1] is None
    assert task.rows_of(task.test.x - torch.tensor([0, 1])).n.tolist() == (Y - 1).tolist()


@pytest.mark.parametrize("copied", [100, 30, 10])
def test_test_rows_that_are_training_rows_are_refused(copied):
    x, y = RNG.normal(size=(400, 2)), np.arange(400) % 2
    task = Task.from_arrays(x[: 300 + copied], y[: 300 + copied], x[300:], y[300:])
    with pytest.raises(InputError, match=f"{copied} of the 100 test rows are also training rows"):
        sepbench.benchmark(task, model="linear", eps=0.1)


@pytest.mark.parametrize("levels", [2, 5, 10, 30, 1000])
def test_chance_duplicates_are_not(levels):
    x, y = RNG.integers(levels, size=(1000, 3)), np.arange(1000) % 2
    x[-5:] = x[:5]
    Task.from_arrays(x[:800], y[:800], x[800:], y[800:]).require_splits()
    Task.from_arrays(x, y).require_splits()


def test_data_that_repeats_its_rows_is_not_split():
    x = np.tile(RNG.normal(size=(100, 3)), (3, 1))
    with pytest.raises(InputError, match="the data repeats its rows"):
        Task.from_arrays(x, x[:, 0] > 0).require_splits()


def test_a_trained_model_is_not_scored_on_a_split_that_was_drawn():
    x = RNG.normal(size=(40, 2))
    model, options = LogisticRegression().fit(x, Y), {"eps": 0.1, "attacks": "known-errors", "verifiers": "none"}
    with pytest.raises(InputError, match=r"already trained.*test=all"):
        sepbench.benchmark(Task.from_arrays(x, Y), model=model, **options)
    assert sepbench.benchmark(Task.from_arrays(x, Y), model=LogisticRegression(), **options).n[0] == 12


def test_many_test_rows_sorted_by_class_are_shuffled():
    x, y = RNG.normal(size=(1000, 2)).astype(np.float32), np.arange(1000) // 500
    task = Task.from_arrays(x_test=x, y_test=y)
    assert np.array_equal(task.test.x, x[task.index])
    assert 0.4 < task.test.y[:500].float().mean() < 0.6


LEVELS = np.random.default_rng(0).integers(256, size=(40, 64))


@pytest.mark.parametrize(
    ("x", "top"),
    [
        (LEVELS, 255),
        ((LEVELS / 255).astype("f"), 1),
        (LEVELS[:, :20] / 255, None),
        (LEVELS // 2, None),
        (LEVELS % 6 / 5, None),
        (LEVELS % 2, None),
        (LEVELS / 256, None),
    ],
)
def test_flat_rows_are_images_only_if_they_show_8_bit_pixels(x, top):
    assert Task.from_arrays(x, np.arange(40) % 2).box == (top and Box(0, top))


@pytest.mark.parametrize("classes", [2, 10, 300])
def test_the_scored_rows_are_a_fair_sample_of_a_file_that_joins_two_sorted_ones(classes):
    y, x = np.tile(np.arange(1500) * classes // 1500, 2), np.arange(3000.0)
    assert Task.from_arrays(x_test=x, y_test=y).test.y[:500].double().mean() == pytest.approx(y.mean(), rel=0.15)
    for seed in range(5):
        mixed = Task.from_arrays(x_test=x, y_test=np.random.default_rng(seed).permutation(y))
        assert torch.equal(mixed.index, torch.arange(3000))
