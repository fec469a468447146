import zipfile

import numpy as np
import pytest
import torch

from sepbench import Box, InputError, load_task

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


def test_a_given_test_split_is_the_test_split(saved):
    task = load_task(saved(x=X[:30], y=Y[:30], x_test=X[30:], y_test=Y[30:]) + ":box=-1+200")
    assert sorted(task.test.x[:, 0].tolist()) == sorted(X[30:, 0].astype(np.float32).tolist())
    assert task.box == Box(-1, 200)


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
        ({"X": X, "y": Y}, "", "'X' must be called 'x'"),
        ({"x": X, "y": Y, "X_test": X, "Y_test": Y}, "", "'X_test' must be called 'x_test'"),
        ({"x": X, "labels": Y}, "", "no array 'y'; the file holds x, labels"),
        ({"x": X, "y": Y, "x_test": X}, "", "no array 'y_test'"),
        ({"x": X, "y": Y.astype(object)}, "", "never unpickled"),
        ({"x": X, "y": Y * 0}, "", "single class"),
        ({"x": X, "y": Y}, ":box=0+1", "outside the declared box"),
        ({"x": np.where(X[7, 2] == X, np.nan, X), "y": Y}, ":scale=minmax", r"x\[7, 2\] is NaN"),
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
