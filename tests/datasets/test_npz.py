import zipfile

import numpy as np
import pytest
import torch

from sepbench import Box, InputError, limits, load_task

X = np.random.default_rng(0).normal(50, 10, (40, 3))
Y = np.arange(40) % 2


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return str(tmp_path / "data.npz")

    return save


def test_values_are_kept_as_given(saved):
    task = load_task(saved(x=X, y=np.array(["b", "a"])[Y], notes=np.array([{}])))
    assert np.array_equal(task.rows.x, X)
    assert [task.class_names[label] for label in task.rows.y[:2]] == ["b", "a"]
    assert task.box is None


@pytest.mark.parametrize("names", ["x y x_test y_test", "X_train y_train X_test y_test", "trainX trainY testX testY"])
def test_given_test_points_keep_their_order(saved, names):
    task = load_task(saved(**dict(zip(names.split(), (X[:30], Y[:30], X[30:], Y[30:]), strict=True))) + ":box=-1+200")
    assert np.array_equal(task.test.x, X[30:].astype(np.float32))
    assert task.index.tolist() == list(range(10))
    assert task.box == Box(-1, 200)


def test_points_held_out_know_their_rows(saved):
    task = load_task(saved(x=X, y=Y))
    assert len(task.test) == 12
    assert np.array_equal(task.test.x, X[task.index].astype(np.float32))
    assert np.array_equal(task.labelled.x, X)


@pytest.mark.parametrize(("names", "options"), [(("x_test", "y_test"), ""), (("x", "y"), ":test=all")])
def test_test_points_may_come_alone(saved, names, options):
    task = load_task(saved(**dict(zip(names, (X, Y * 0 + 281), strict=True))) + options)
    task.require_splits()
    assert np.array_equal(task.test.x, X.astype(np.float32))
    assert (task.test_only, task.class_names, task.train.x.shape) == (True, ("281",), (0, 3))


def test_test_points_sorted_by_class_draw_a_warning_if_a_class_is_cut_off(saved):
    task = load_task(saved(x_test=X, y_test=np.sort(Y)))
    assert "the first 20 hold 1 of the 2 classes" in task.cautions(20)[0]
    assert task.cautions(40) == load_task(saved(x_test=X, y_test=Y)).cautions(1) == ()


def test_features_are_fixed_and_bounded_by_number(saved):
    task = load_task(saved(x=X, y=Y) + ":fixed=0,ranges=2:0..")
    low, high = limits(task.test.x[:1], task.box)
    assert low[0].tolist() == [task.test.x[0, 0], -np.inf, 0]
    assert high[0].tolist() == [task.test.x[0, 0], np.inf, np.inf]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_uint8_images_with_channels_last(saved, monkeypatch, streamed, order):
    if streamed:
        monkeypatch.setattr("sepbench.contracts.task._IN_MEMORY", 0)
        monkeypatch.setattr("sepbench.host.mapped.LARGE", 2000)
    images = np.random.default_rng(0).integers(256, size=(40, 5, 6, 3), dtype=np.uint8).copy(order)
    path = saved(x=images[:30], y=Y[:30], x_test=images[30:], y_test=Y[30:])
    first = torch.from_numpy(images).permute(0, 3, 1, 2).flatten(1).float()
    raw, scaled = load_task(path), load_task(path + ":scale=pixels")
    assert (raw.shape, raw.schema.channels_last, raw.box, scaled.box) == ((3, 5, 6), True, Box(0, 255), Box(0, 1))
    assert torch.equal(raw.test.x, first[30:])
    assert torch.equal(scaled.test.x, first[30:] / 255)
    assert torch.equal(raw.train.y, torch.cdist(raw.train.x, first).argmin(1) % 2)
    assert np.array_equal(raw.rows_of(raw.test.x), images[30:])
    assert load_task(path + ":channels=first").shape == (5, 6, 3)


def test_scaling_sees_training_rows_only_and_precedes_rounding(saved):
    x = np.column_stack([X[:, 0] + 1e12, np.full(40, 0.1)])
    task = load_task(saved(x=x[:30], y=Y[:30], x_test=np.add(x[30:], [1000, 0]), y_test=Y[30:]) + ":scale=standard")
    assert task.train.x.mean(0).tolist() == pytest.approx([0, 0], abs=1e-4)
    assert task.train.x.std(0, correction=0).tolist() == pytest.approx([1, 0], abs=1e-4)
    assert (task.test.x[:, 0] > 50).all()


def test_images_keep_their_shape(saved):
    task = load_task(saved(x=np.arange(40 * 16).reshape(40, 1, 4, 4).astype(np.uint8), y=Y))
    assert task.shape == (1, 4, 4)
    assert torch.equal(task.rows.x[1], torch.arange(16.0, 32).double())


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"X": X, "x_train": X, "y": Y}, "", "both 'X' and 'x_train' could be x"),
        ({"x": X, "y": Y[1:]}, "", "one label for each of the 40 rows"),
        ({"x": X, "y": np.eye(2)[Y]}, "", "one-hot"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "", r"x_test: a row has shape \(2,\)"),
        ({"x": X + 250, "y": Y}, ":scale=pixels", r"not \[0, 255\]"),
        ({"x": X, "y": Y}, ":fixed=3", "no column '3'"),
        ({"x": X, "labels": Y}, "", "no array 'y'; the file holds x, labels"),
        ({"x": X, "y": Y, "x_test": X}, "", "no array 'y_test'"),
        ({"x": X, "y": Y.astype(object)}, "", "never unpickled"),
        ({"x": X, "y": Y * 0}, "", "single class"),
        ({"x": X, "y": Y}, ":box=0+1", "outside the declared box"),
        ({"x": np.where(X[7, 2] == X, np.inf, X), "y": Y}, ":scale=minmax", r"x\[7, 2\] is infinite"),
    ],
)
def test_faults_are_named(saved, arrays, options, message):
    with pytest.raises(InputError, match=message):
        load_task(saved(**arrays) + options)


def test_a_truncated_file_is_refused(saved, tmp_path):
    path = saved(x=X, y=Y)
    (tmp_path / "data.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:700])
    with pytest.raises(InputError, match=r"not a whole \.npz file"):
        load_task(path)


def test_size_is_refused_from_the_headers(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**9,)})
    with pytest.raises(InputError, match="limit is 100,000,000"):
        load_task(str(tmp_path / "big.npz"))
