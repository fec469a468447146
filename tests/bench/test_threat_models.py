"""Units, whole numbers, one-way features, a target and a box for each point, against closed forms and brute force."""

import itertools
import math
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import brentq
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import sepbench
from sepbench.contracts.declarations import declare
from sepbench.contracts.rules import Rules
from sepbench.scoring.floor import conflicts_at_each_eps
from sepbench_verifiers.problems.norms import Norm
from support import command
from support.threats import COLUMNS, THREATS, UNIT, arguments, nearest_errors, room, table, units

NORMS = (1, 2, math.inf)
EPS = [0.7, 1, 2.2]
TRAIN, (ROWS, Y) = table(500, 0), table(30, 1)
CASES = [*zip(THREATS, itertools.cycle(NORMS), strict=False), ("all", 1), ("all", 2)]


class Network(torch.nn.Sequential):
    def forward(self, x):
        return super().forward((x - torch.tensor([0.0, 15, 4])) / 3)

    def predict(self, rows):
        return self(torch.tensor(rows.to_numpy()).float()).argmax(1).numpy()


@cache
def trained(kind):
    if kind != "network":
        kinds = {
            "linear": LogisticRegression(max_iter=999),
            "forest": RandomForestClassifier(5, max_depth=4, random_state=0),
        }
        return kinds[kind].fit(*TRAIN)
    with sepbench.global_seed(0):
        network = Network(torch.nn.Linear(3, 12), torch.nn.ReLU(), torch.nn.Linear(12, 3))
    optimiser, x = torch.optim.Adam(network.parameters(), 0.05), torch.tensor(TRAIN[0].to_numpy()).float()
    for _ in range(80):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(x), torch.tensor(TRAIN[1])).backward()
        optimiser.step()
    return network


def assert_between(results, truth, *, step=0.0, closed=True):
    """`truth` is each point's distance to an error, too high by at most `step`."""
    for row in results.itertuples():
        least, most = (truth <= row.eps).mean(), (truth <= row.eps + step).mean()
        assert least - 1e-9 <= row.adv_risk <= most + 1e-9
        assert row.adv_risk_certified == row.adv_risk if closed else row.adv_risk_certified >= row.adv_risk
        assert row.separation <= row.adv_risk


def closed_form(model, rows, y, given, norm):
    """On two classes: the ε at which the most that an allowed move gains is the margin. Found by water-filling."""

    def gain(eps, w, cap):
        if norm == math.inf:
            return w @ np.minimum(cap, eps)
        if norm == 1:
            order = np.argsort(-w)
            return w[order] @ np.diff(np.minimum(np.cumsum(np.minimum(cap[order], eps)), eps), prepend=0)
        if np.linalg.norm(cap) <= eps:
            return w @ cap
        return w @ np.minimum(cap, w * brentq(lambda t: np.linalg.norm(np.minimum(cap, w * t)) - eps, 0, 1e9))

    found = []
    for number, (row, margin) in enumerate(
        zip(rows.to_numpy(float), model.decision_function(rows) * (2 * y - 1), strict=True)
    ):
        unit, (low, high), way = units(given, row), room(given, row, number), model.coef_[0] * (1 - 2 * y[number])
        args = np.abs(way) * unit, np.where(way > 0, high, -low) / unit
        if margin <= 0 or y[number] == given.get("target") or gain(99, *args) < margin:
            found.append(0 if margin <= 0 else math.inf)
        else:
            found.append(brentq(lambda eps, args=args, margin=margin: gain(eps, *args) - margin, 1e-9, 99))
    return np.array(found)


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_a_linear_model_has_its_closed_form(name, norm):
    given = arguments(name, ROWS) | {"integers": (), "reals": "*"}
    given |= {"target": 1} if "target" in given else {}
    model, y = LogisticRegression().fit(TRAIN[0], (TRAIN[1] == 1) * 1), (Y == 1) * 1
    results = sepbench.evaluate(model, ROWS, y, eps=EPS, norm=norm, attacks="midpoints", **given)
    assert_between(results.assign(adv_risk=results.adv_risk_certified), closed_form(model, ROWS, y, given, norm))


@pytest.mark.parametrize(("name", "norm"), CASES)
@pytest.mark.parametrize("kind", ["linear", "forest", "network"])
def test_the_bracket_closes_on_brute_force(kind, name, norm):
    model, given = trained(kind), arguments(name, ROWS)
    results = sepbench.evaluate(model, ROWS, Y, eps=EPS, norm=norm, attacks="strong:audit=0,effort=0.1", **given)
    assert_between(results, nearest_errors(model.predict, ROWS, Y, given, norm, 2.3), step=0.025)
    points, examples = results.attrs["details"].examples(len(EPS) - 1)
    for point, example in zip(points, examples.to_numpy(float), strict=True):
        row = ROWS.to_numpy(float)[point]
        move, (low, high) = example - row, room(given, row, point)
        assert ((low - 1e-6 <= move) & (move <= high + 1e-6)).all() and (move[1:] % 1 == 0).all()
        assert np.linalg.norm(move / units(given, row), norm) <= EPS[-1] + 1e-6


@pytest.mark.parametrize("norm", NORMS)
def test_the_attacks_alone_find_what_brute_force_does(norm):
    model, given = trained("network"), arguments("all", ROWS)
    attacks = ["min-norm", "apgd:budget=200", "whole-numbers:budget=500"]
    results = sepbench.evaluate(model, ROWS, Y, eps=EPS, norm=norm, attacks=attacks, verifiers="none", **given)
    truth = nearest_errors(model.predict, ROWS, Y, given, norm, 2.3)
    assert_between(results.assign(adv_risk_certified=results.adv_risk), truth, step=0.025)


def as_task(name):
    task = sepbench.Task.from_arrays(TRAIN[0].to_numpy(), TRAIN[1], ROWS.to_numpy(), Y)
    given = arguments(name, ROWS)
    given["unit"] = [given.get("unit", {}).get(column, 1) for column in COLUMNS] if "unit" in given else None
    places = {key: [*map(COLUMNS.index, value)] for key, value in given.items() if key[:2] in ("in", "de")}
    return declare(task, **given | places)


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("spec", ["cube:diameter=5", "ball-carving:diameter=12", "pruned-nn:eps=0.5"])
def test_a_defense_is_searched_under_the_whole_threat(spec, norm):
    task, options = as_task("all"), {"model": trained("network"), "eps": EPS, "norm": norm}
    classifier = sepbench.build(task, spec, **options).classifier
    results = sepbench.benchmark(task, spec, attacks=["white-box", "whole-numbers:budget=500"], **options)

    def predict(rows):
        return classifier(torch.tensor(rows.to_numpy()).float()).numpy()

    truth = nearest_errors(predict, ROWS, Y, arguments("all", ROWS), norm, 2.3, 101)
    assert_between(results, truth, step=0.05, closed=False)
    if spec != "pruned-nn:eps=0.5" or norm == 2:
        assert (results.adv_risk_certified - results.adv_risk).max() <= (0.1 if norm == 2 else 0)


def test_undeclared_whole_numbers_are_bracketed_under_both_readings():
    def risks(**declared):
        options = {"eps": 0.7, "norm": "inf", "attacks": "strong:audit=0,effort=0.1"}
        row = sepbench.evaluate(trained("forest"), ROWS, Y, **options, **declared).iloc[0]
        return row.adv_risk, row.adv_risk_certified, row.threat

    both, whole, real = risks(), risks(integers=["age", "cards"]), risks(reals=["age", "cards"])
    assert both[0] == whole[0] == whole[1] < real[0] == real[1] == both[1]
    assert "age and cards stay whole numbers" in whole[2] and len({both[2], whole[2], real[2]}) == 3
    assert sepbench.load_task("digits").rules.plain


def test_the_unlit_pixel_of_a_flattened_image_is_real():
    linear, x = torch.nn.Linear(2, 2, bias=False), torch.tensor([[0.0, 0.25], [0.0, 0.75]])
    linear.weight.data = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    (row,) = sepbench.evaluate(linear, x, [0, 0], eps=0.2, norm="inf").itertuples()
    assert (row.adv_risk, row.adv_risk_certified) == (0.5, 0.5)  # 0.25 − 0.2 < 0 + 0.2


def test_plugins_that_know_only_the_plain_ball_stay_sound():
    """The boundary is x₀ = 0, and ε = 1 moves x₀ by 4."""
    x = np.stack([np.linspace(-10.25, 9.75, 21), np.full(21, 0.5)], 1)

    def distance(setting):
        return lambda target, query: sepbench.Evidence(radius=query.x[:, 0].abs().double() * 0.999)

    def straight(setting):
        return lambda target, x, y, eps: x - eps * x.sign() * torch.tensor([1, 0])

    options = {"eps": [0.5, 1], "attacks": [straight], "verifiers": [distance], "unit": [4, 1]}
    results = sepbench.evaluate(lambda x: (x[:, 0] > 0) * 1, x, (x[:, 0] > 0) * 1, **options)
    assert results.adv_risk.tolist() == results.adv_risk_certified.tolist() == pytest.approx([4 / 21, 8 / 21])
    assert "overstep" not in results["flags"][0]


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_conflicts_are_those_of_brute_force(name, norm):
    task, given, values = as_task(name), arguments(name, ROWS), ROWS.to_numpy(float)
    threat = sepbench.Threat(norm, (2.2,), rules=task.rules.among(task.class_names))
    found = {tuple(sorted(edge)) for edge in next(conflicts_at_each_eps(task.test, threat, None, relaxed=False)).edges}

    def cost(i, z):
        (low, high), move = room(given, values[i], i), z - values[i]
        inside = ((low <= move) & (move <= high)).all(1)
        return np.where(inside, np.linalg.norm(move / units(given, values[i]), norm, axis=1), math.inf)

    def needed(i, j):
        if "target" in given:
            return min((cost(a, values[[b]])[0] for a, b in ((i, j), (j, i)) if Y[b] == 2), default=math.inf)
        low, high = np.minimum(values[i], values[j]), np.maximum(values[i], values[j])
        axes = np.linspace(low[0], high[0], 101), np.arange(low[1], high[1] + 1), np.arange(low[2], high[2] + 1)
        z = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
        return np.maximum(cost(i, z), cost(j, z)).min()

    needs = {(i, j): needed(i, j) for i, j in itertools.combinations(range(len(Y)), 2) if Y[i] != Y[j]}
    sure = {pair for pair, eps in needs.items() if eps <= 2.2}
    assert all(needs[pair] < 2.25 for pair in found)
    assert len(sure - found) <= (0 if norm == math.inf else 0.1 * len(sure))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("scaled", [False, True])
def test_whatever_is_shrunk_is_allowed_and_covered_by_the_proofs_regions(norm, scaled):
    generator = torch.Generator().manual_seed(0)
    shift, spread = torch.tensor(
        [[37.3, 1e3, -2.1, 0.3], [11.7, 450.3, 0.37, 3]] if scaled else [[0] * 4, [1] * 4]
    ).double()
    values = torch.randint(0, 60, (200, 4), generator=generator).double()
    scale = {"shift": tuple(shift.tolist()), "spread": tuple(spread.tolist())} if scaled else {}
    rules = Rules((10, 3, 0.7, 20), (0, 3), (0, 1), (0, 1), increase=(1,), decrease=(2,), **scale)
    moves = sepbench.Moves(((values - shift) / spread).float(), Norm(norm), None, rules)
    unit = torch.tensor([0.1, 0, 0, 0.2]) * values + torch.tensor([0, 3, 0.7, 0])
    for eps, outward in itertools.product((1 / 3, 1, 2.5), (False, True)):
        z = moves.shrink(moves.x + 9 * torch.randn(20, 200, 4, generator=generator) / spread, eps, outward=outward)
        move = z.double() * spread + shift - values
        assert moves.holds(z).all() and (moves.distance(z) <= eps).all()
        assert ((move[..., :2] - move[..., :2].round()).abs() < 1e-3).all()
        assert (move[..., 1] > -1e-3).all() and (move[..., 2] < 1e-3).all()
        assert (sepbench.length(move / unit.clamp(min=0.1), norm) <= eps + 1e-3).all()
        regions, delta = moves.regions(eps * 1.0002), z.double() - moves.x
        assert ((regions.low <= delta) & (delta <= regions.high)).all()


FRAME = ROWS.assign(job=["clerk", "chef"] * 15)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"unit": {"incme": 500}}, "unit: there is no column 'incme'.*income"),
        ({"unit": {"income": -5}}, "unit: income needs a positive number"),
        ({"unit": {"income": "much"}}, "unit: income needs a positive number"),
        ({"unit": [1, 2]}, r"unit: has shape \(2,\)"),
        ({"increase": ["job"]}, "increase: 'job' is a category"),
        ({"increase": "age", "fixed": "age"}, "increase: 'age' is fixed"),
        ({"increase": "age", "decrease": "age"}, "age: named in both increase and decrease"),
        ({"integers": "age", "reals": "age"}, "age: named in both integers and reals"),
        ({"integers": ["income"]}, "integers: income holds 0.86.*not a whole number"),
        ({"target": 7}, "target: there is no class '7'"),
        ({"box": (ROWS + 1, ROWS + 2)}, "box: row 0 lies outside its own box, at income"),
        ({"box": (ROWS[:5], ROWS[:5])}, "box: has shape"),
        ({"eps": pd.Series({"income": 500, "age": 1})}, "eps: it has a value for each feature.*unit"),
        ({"eps": {"income": 500}}, "unit"),
        ({"eps": [500, 1, 1, 0]}, "unit"),
        ({"eps": np.array([1, 2, 50, 500])}, "unit"),
    ],
)
def test_a_bad_declaration_gets_a_short_error(given, message):
    model = make_pipeline(make_column_transformer(("passthrough", COLUMNS)), LogisticRegression(max_iter=999)).fit(
        FRAME, Y
    )
    with pytest.raises(sepbench.InputError, match=message):
        sepbench.evaluate(model, FRAME, Y, **{"eps": 1} | given)


def test_the_manuals_example_closes_its_bracket():
    scope = {}
    exec(
        re.search("```python\n(.*?)```", (Path(__file__).parents[2] / "docs/threat-models.md").read_text(), re.S)[1],
        scope,
    )
    row = scope["rows"].iloc[0]
    assert row.risk < row.adv_risk == row.adv_risk_certified


def test_a_fixed_timestamp_does_not_swallow_eps():
    x = np.stack([np.linspace(-1.05, 0.95, 21), 1.7e9 + np.arange(21)], 1)
    options = {"eps": np.array([0.1]), "attacks": "random-search", "fixed": [1]}
    assert sepbench.evaluate(lambda x: (x[:, 0] > 0) * 1, x, (x[:, 0] > 0) * 1, **options).adv_risk[0] == 2 / 21


def test_a_run_takes_the_words_from_flags_and_specs_and_verifies(tmp_path, monkeypatch):
    import joblib

    monkeypatch.chdir(tmp_path)
    ROWS.assign(label=Y).to_csv("credit.csv", index=False)
    joblib.dump(trained("forest"), "forest.joblib")
    given = arguments("all", ROWS)
    np.savez("boxes.npz", low=given["box"][0], high=given["box"][1])
    spec = "credit.csv:test=all,box=boxes.npz,integers=age+cards"
    flags = [*(f"--unit={name}:{size}" for name, size in UNIT.items()), "--increase", "age", "--target", 2]
    common = ["--model", "forest.joblib", "--norm", 1, "--eps", 2.2, "--jobs", 1, "--out", "out"]
    outcome = command.sepbench("run", "--dataset", spec, *flags, *common)
    assert outcome.code == 0, outcome.err
    results = command.results(tmp_path / "out")
    assert_between(results, nearest_errors(trained("forest").predict, ROWS, Y, given, 1, 2.3), step=0.025)
    assert "age may only increase" in " ".join(outcome.out.split()) and "income by 0.5" in results.threat[0]
    assert command.sepbench("verify", "out").code == 0
