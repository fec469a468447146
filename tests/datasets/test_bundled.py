import joblib
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

from sepbench import Box, InputError, benchmark, estimate_separation, load_task


@pytest.mark.parametrize(
    ("name", "rows", "d", "classes"), [("breast-cancer", 569, 30, 2), ("wine", 178, 13, 3), ("iris", 150, 4, 3)]
)
def test_tables_are_scaled_by_the_training_split(name, rows, d, classes):
    task = load_task(name)
    assert len(task.train) + len(task.validation) + len(task.test) == rows
    assert (task.classes, task.box, task.rows) == (classes, None, None)
    assert torch.equal(task.train.x.amin(0), torch.zeros(d))
    assert torch.equal(task.train.x.amax(0), torch.ones(d))


def test_class_names_follow_the_labels():
    task = load_task("breast-cancer:split=all")
    assert dict(zip(task.class_names, task.rows.y.bincount().tolist(), strict=True)) == {
        "malignant": 212,
        "benign": 357,
    }


def test_digits_are_images_in_a_box():
    task = load_task("digits")
    assert (task.shape, task.box, task.rows, task.classes) == ((1, 8, 8), Box(0, 1), None, 10)
    assert (task.train.x * 16).unique().tolist() == list(range(17))
    assert task.digest != load_task("digits:seed=1").digest


@pytest.mark.parametrize(("eps", "bound"), [(0.8, 96), (1.01, 537)])
def test_all_digits_give_the_reference_bounds(eps, bound):
    rows = load_task("digits:split=all").rows
    assert estimate_separation(rows.x, rows.y, eps).lower * 1797 == pytest.approx(bound)


@pytest.mark.parametrize("name", ["digits", "breast-cancer", "wine", "iris"])
def test_a_trained_model_is_scored_only_if_it_is_declared_to_know_the_split(name, tmp_path):
    task, file = load_task(name), tmp_path / "tree.joblib"
    joblib.dump(tree := DecisionTreeClassifier(max_depth=3, random_state=0).fit(task.train.x, task.train.y), file)
    quick = {"eps": 0.01, "points": 20, "attacks": "known-errors", "verifiers": "none"}
    for model in (tree, tree.predict, str(file)):
        with pytest.raises(InputError, match=r"already trained.*trained_on=train"):
            benchmark(name, model=model, **quick)
    for model in ({"model": tree, "trained_on": "train"}, {"model": f"{file}:trained_on=train"}):
        assert 1 - benchmark(name, **model, **quick).risk[0] == pytest.approx(
            tree.score(task.test.x[:20], task.test.y[:20])
        )
