"""Where the clean points favour another reading, the refusal names an argument that gives the right answers."""

import math
import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import sepbench
from sepbench.adapters.readings import is_clearly_better
from sepbench.plugins.models import adapted_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
Y = np.arange(120) % 4
X = (4 * np.eye(4)[Y] + RNG.normal(0, 0.3, (120, 4))).astype("f")
ANIMALS = np.array(["cat", "dog", "horse", "fox"])
LINE = np.linspace(-1, 1, 120, dtype="f")[:, None]
SIDE = (LINE[:, 0] > 0) * 1
PATTERNS = RNG.random((4, 4, 4, 3))
IMAGES = (0.8 * PATTERNS[Y] + 0.2 * RNG.random((120, 4, 4, 3))).astype("f")
FIRST = IMAGES.transpose(0, 3, 1, 2)


def nearest_pattern(patterns, white=1):
    centres = torch.tensor(white * (0.8 * patterns + 0.1)).float().flatten(1)
    return lambda x: -(x.flatten(1) - centres[:, None]).abs().clamp(max=white).sum(2).T


def errors(model, x, y, **declared):
    task = sepbench.Task.from_arrays(x_test=x, y_test=y)
    return int((adapted_model(model, task, **declared)(task.test.x) != task.test.y).sum())


@pytest.mark.parametrize(
    ("model", "x", "y", "argument"),
    [
        (nn.Identity(), X, ANIMALS[Y], "classes=cat+dog+horse+fox"),
        (lambda x: x.argmax(1), X, ANIMALS[Y], "classes=cat+dog+horse+fox"),
        (LogisticRegression().fit(X, Y), X, ANIMALS[Y], "classes=cat+dog+horse+fox"),
        (lambda x: -x, LINE, SIDE, "classes=1+0"),
        (lambda x: 0.5 + 0.6 * x, LINE, SIDE, "threshold=0.5"),
        (nn.LogSigmoid(), LINE, SIDE, "threshold=-0.693147"),
        (lambda x: (x, x + 0.5 * x.roll(1, 1)), X, Y, "output=0"),
        (lambda x: {"logits": -x, "main": x}, X, Y, "output=main"),
        (lambda x: (x[:, 0] > 0, x.sigmoid() ** 2), LINE, SIDE, "output=1"),
        (nearest_pattern(PATTERNS), FIRST, Y, "layout=channels-last"),
        (LogisticRegression().fit(FIRST.reshape(120, -1), Y), IMAGES, Y, "layout=channels-first"),
        (nearest_pattern(PATTERNS), (255 * IMAGES).astype("u1"), Y, "pixels=1"),
        (nearest_pattern(PATTERNS, 255), IMAGES, Y, "pixels=255"),
        (nearest_pattern(PATTERNS), FIRST, ANIMALS[Y], "classes=cat+dog+horse+fox,layout=channels-last"),
    ],
)
def test_a_refusal_names_the_argument_and_that_argument_is_taken(model, x, y, argument):
    with pytest.raises(sepbench.InputError, match=f"Say {re.escape(argument)} if") as refusal:
        errors(model, x, y)
    found = []
    for words in re.findall(r"(?:Say|; or) (\S+) if", str(refusal.value)):
        declared = dict(word.split("=") for word in words.split(","))
        found.append(errors(model, x, y, **declared | {k: int(v) for k, v in declared.items() if k == "pixels"}))
    assert len(found) == 2 and min(found) == 0


@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        (nn.Identity(), X, np.sort(ANIMALS)[Y]),
        (nn.Sigmoid(), 200 * LINE, SIDE),
        (lambda x: (x, x.softmax(1), x.argmax(1), x.softmax(1).amax(1)), X, Y),
        (lambda x: {"features": x.repeat(1, 3), "scores": x}, X, Y),
        (lambda x: [row.numpy() for row in x], X, Y),
        (LogisticRegression().fit(X, ANIMALS[Y]).predict_proba, X, ANIMALS[Y]),
        (nearest_pattern(PATTERNS), IMAGES, Y),
        (LogisticRegression().fit(IMAGES.reshape(120, -1), Y), IMAGES, Y),
    ],
)
def test_an_ordinary_model_needs_no_argument(model, x, y):
    assert errors(model, x, y) == 0


@pytest.mark.parametrize(
    ("model", "x", "y", "argument"),
    [
        (nn.Identity(), X[:12], ANIMALS[Y[:12]], "classes=cat+dog+horse+fox"),
        (lambda x: x.roll(1, 1), X[:8], Y[:8], "classes=3+0+1+2"),
        (lambda x: -x, LINE[::20], SIDE[::20], "classes=1+0"),
        (nearest_pattern(PATTERNS), FIRST[:12], Y[:12], "layout=channels-last"),
    ],
)
def test_a_few_errors_refute_a_reading_if_another_mends_them_all(model, x, y, argument):
    with pytest.raises(sepbench.InputError, match=f"Say {re.escape(argument)} if"):
        errors(model, x, y)


@pytest.mark.parametrize("n", range(2, 41))
def test_a_coin_is_seldom_taken_for_a_model_with_its_classes_swapped(n):
    y, chance = torch.arange(n) % 2, 0
    for wrong in range(n + 1):
        swapped = torch.arange(n) < wrong
        chance += math.comb(n, wrong) / 2**n * is_clearly_better(swapped, ~swapped, y, fitted=2)
    assert chance <= (1 / 64 if n < 20 else 1 / 400)


@pytest.mark.parametrize("classes", [2, 10, 50])
def test_a_model_that_knows_nothing_is_not_refused(classes):
    for seed in range(5):
        with sepbench.global_seed(seed):
            x, y = torch.rand(150, 3, 4, 4), torch.arange(150) % classes
            network = nn.Sequential(nn.Flatten(), nn.Linear(48, classes))
        assert errors(network, x, y) == int((network(x).argmax(1) != y).sum())


def test_a_logit_that_was_trained_to_favour_a_rare_class_is_not_refused():
    """A threshold of 0.5 gets clearly more points right, as any higher one would."""
    y = (np.arange(1000) % 20 == 0) * 1
    x = (RNG.normal(size=(1000, 1)) + 1.2 * (y[:, None] - 0.5)).astype("f")
    assert errors(lambda rows: 1.2 * rows, x, y) == ((x[:, 0] > 0) != y).sum()


def test_an_estimator_that_names_its_classes_may_be_wrong_at_every_point():
    assert errors(LogisticRegression().fit(LINE, SIDE), LINE, 1 - SIDE) == 120


def test_a_probability_that_is_0_or_1_at_every_clean_point_is_no_label():
    x = LINE + np.sign(LINE)
    neighbours = KNeighborsClassifier(15).fit(x, SIDE)
    task = sepbench.Task.from_arrays(x_test=x, y_test=SIDE)
    between = torch.linspace(-0.2, 0.2, 41)[:, None]
    base = adapted_model(lambda rows: neighbours.predict_proba(np.asarray(rows))[:, 1], task)
    assert np.array_equal(base(between), neighbours.predict(between))


def test_numbered_folders_may_have_been_sorted_as_text(tmp_path):
    """With one image a class, only a known order can be told from chance."""
    from PIL import Image

    order = sorted(map(str, range(16)))
    for place, name in enumerate(order):
        (tmp_path / name).mkdir()
        Image.fromarray(255 * np.eye(16, dtype="u1")[place].reshape(4, 4)).save(tmp_path / name / "a.png")
    with pytest.raises(sepbench.InputError, match=re.escape(f"Say classes={'+'.join(order)} if")):
        sepbench.build(f"{tmp_path}:test=all", model=nn.Flatten())


@pytest.mark.parametrize(("shift", "refused"), [(0, True), (30, False)])
def test_under_scale_a_model_is_asked_about_unless_the_points_tell(tmp_path, shift, refused):
    x = 5 * LINE + shift
    np.savez(tmp_path / "d.npz", x_test=x, y_test=SIDE)
    task, model = sepbench.load_task(f"{tmp_path}/d.npz:scale=standard"), LogisticRegression().fit(x, SIDE)
    if refused:
        with pytest.raises(sepbench.InputError, match=r"Say scaled=true if .*; or scaled=false if"):
            adapted_model(model, task)
    assert torch.equal(adapted_model(model, task, scaled=False if refused else None)(task.test.x), task.test.y)


@pytest.mark.parametrize(
    ("declared", "complaint"),
    [
        ({"threshold": 0.5}, "gives 4 scores"),
        ({"threshold": "high"}, "expected a finite number"),
        ({"output": "main"}, "has no output 'main'"),
        ({"layout": "nhwc"}, "expected channels-first or channels-last"),
        ({"pixels": 255}, "neither in"),
        ({"columns": ["a"]}, "not a table"),
        ({"classes": ["a"]}, "classes= names 1"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(declared, complaint):
    with pytest.raises(sepbench.InputError, match=complaint):
        sepbench.evaluate(nn.Identity(), X, Y, eps=0.1, **declared)
