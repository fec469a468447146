"""The checker passes honest proofs about forests and cells. Whatever is planted, it rejects a claim that is false."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier

import sepbench
from sepbench.contracts.rules import Rules
from sepbench_checker.files import Rejected, document
from sepbench_checker.replay import Model
from sepbench_defenses.verifiers.trees import tree_proofs
from sepbench_verifiers.cells import Cells
from sepbench_verifiers.methods import separable
from sepbench_verifiers.methods.work import finish
from sepbench_verifiers.problems.regions import Regions
from sepbench_verifiers.proofs.files import packed, proof_file
from sepbench_verifiers.trees import branching, relaxation
from support.estimators import Source, asked

NORMS = [1.0, 2.0, math.inf]


class Forest:
    """On whole numbers, so that the distance to the nearest error is known from the estimator's answers at them all."""

    def __init__(self):
        rng = np.random.default_rng(0)
        x = rng.integers(6, size=(400, 5)).astype(float)
        y = np.digitize(x @ rng.normal(size=5) + rng.normal(size=400), [-1.5, 2.5])
        self.source = Source(RandomForestClassifier(12, max_depth=4, random_state=0).fit(x, y), range(5), range(3))
        self.grid = np.array(list(itertools.product(range(6), repeat=5)), dtype=float)
        self.answers = self.source.estimator.predict(self.grid)
        self.points = x[np.argsort(-self.source.estimator.predict_proba(x).max(1))[:48:8]]

    def claim(self, x, norm, target):
        label = int(self.source.estimator.predict(x[None])[0])
        target = None if target is None else (label + target) % 3
        wrong = self.answers != label if target is None else self.answers == target
        truth = np.linalg.norm(self.grid[wrong] - x, norm, 1).min()
        return {"x": x, "label": label, "target": target, "norm": norm, "eps": truth, "least": 0, "most": 5, "whole": 1}

    def prove(self, claim):
        rules = Rules(whole=(*range(5),), integers=(*range(5),), target=claim["target"])
        x, box = torch.tensor(claim["x"][None]).float(), sepbench.Box(0, 5)
        found = tree_proofs(*asked(self.source, x, claim["norm"], (claim["eps"],), box, 1e9, rules=rules))
        return Model("trees", found.model.data), found.files[0], found.model.data


class Partition:
    """In the plane, where a fine grid finds an error within 0.01 of the nearest."""

    def __init__(self, radius):
        rng = np.random.default_rng(1)
        centres = rng.random((40, 2))
        self.cells = Cells(centres, np.digitize(centres[:, 0] + 0.1 * rng.normal(size=40), [0.45, 0.8]), radius)
        self.grid = np.array(list(itertools.product(np.linspace(0, 1, 201), repeat=2)))
        apart = np.linalg.norm(self.grid[:, None] - centres, axis=2)
        cell = apart.argmin(1) if radius is None else np.column_stack([apart <= radius, apart[:, 0] >= 0]).argmax(1)
        self.answers = np.append(self.cells.labels, -1)[cell]
        self.points = [
            x for x in self.grid[rng.integers(len(self.grid), size=30)] if self.claim(x, 2, None)["eps"] > 0.08
        ][:6]

    def claim(self, x, norm, target):
        label = int(self.answers[(self.grid == x).all(1)][0])
        target = None if target is None else (label + target) % 3
        wrong = self.answers != label if target is None else self.answers == target
        truth = np.linalg.norm((self.grid[wrong] - x) / [1, 0.7], norm, 1).min() * (label >= 0)
        return {
            "x": x,
            "label": label,
            "target": target,
            "norm": norm,
            "eps": truth,
            "least": 0,
            "most": 1,
            "unit": [1, 0.7],
        }

    def prove(self, claim):
        region = Regions.around(
            torch.tensor(claim["x"][None]),
            claim["eps"],
            claim["norm"],
            0.0,
            1.0,
            torch.tensor([1, 0.7], dtype=torch.float64),
        )
        proof = finish(self.cells.prove(region, claim["label"], claim["target"]))
        return Model("cells", self.cells.file), proof, self.cells.file


@pytest.fixture(scope="module", params=["forest", "voronoi", "balls"])
def subject(request):
    return Forest() if request.param == "forest" else Partition(None if request.param == "voronoi" else 0.22)


def false_claims(subject):
    """Each is false by a hair: an error lies at its very radius."""
    cases = zip(subject.points, itertools.cycle(NORMS), itertools.cycle([None, 1]))
    return [claim | {"eps": claim["eps"] * (1 + 1e-9)} for claim in itertools.starmap(subject.claim, cases)]


def spoiled(part, rng):
    """With one array changed: an entry scaled, negated, moved or dropped, or all of it scaled."""
    name = rng.choice([name for name, each in part.items() if each.size])
    array, at = part[name].copy(), rng.integers(len(part[name]))
    way = rng.integers(5) if array.dtype.kind == "f" else rng.integers(2)
    if way == 0:
        return part | {name: np.delete(array, at, 0)}
    if way == 1:
        array[at] = array[rng.integers(len(array))] if rng.random() < 0.7 else -1
    else:
        array[slice(None) if way == 2 else at] *= rng.choice([-1, 0, 0.5, 1.1, 1e6, np.nan])
    return part | {name: array}


def test_true_claims_replay_and_no_change_to_their_proofs_passes_a_false_one(subject):
    rng, most = np.random.default_rng(0), 0
    for false in false_claims(subject):
        true = false | {"eps": false["eps"] - 0.02}
        model, proof, _ = subject.prove(true)
        model.replay(proof, true)
        (part,) = document(proof)["parts"]
        most = max(most, (part["ball"] > 0).sum())
        for changed in (part, *(spoiled(part, rng) for _ in range(25 if part["feature"].size else 0))):
            with pytest.raises(Rejected):
                model.replay(proof_file(model.digest, "", [changed]), false)
    assert most > 1


def test_a_proof_does_not_pass_for_a_model_that_was_changed(subject):
    claim = false_claims(subject)[0]
    claim["eps"] -= 0.02
    _, proof, data = subject.prove(claim)
    stored = document(data)
    if "value" in stored:
        kind, stored["offset"] = "trees", 13.0 * (np.arange(3) != claim["label"])
    else:
        kind, stored["labels"] = "cells", (stored["labels"] + 1) % 3
    model = Model(kind, packed(stored))
    with pytest.raises(Rejected):
        model.replay(proof_file(model.digest, "", document(proof)["parts"]), claim)


@pytest.mark.parametrize(("weight", "prices"), [(5e-324, np.zeros(3)), (1.0, np.full(3, 2**62))])
def test_multipliers_that_underflow_or_wrap_round_prove_nothing_about_trees(weight, prices):
    """Each of two stumps gives the rival 0.4 above 0, and it needs 0.6. The facts are out of the region's reach."""
    stump, none = np.array([[1, 2], [-1, -1], [-1, -1]]), np.zeros(0, dtype=np.int64)
    stored = {"inputs": 1, "labels": [0, 1], "feature": np.array([0]), "edge": np.zeros(1), "rounding": 0.0}
    stored |= {"roots": np.array([0, 3]), "children": np.concatenate([stump, np.where(stump > 0, stump + 3, -1)])}
    stored |= {"split": np.array([0, -1, -1] * 2), "value": np.array([[0, 0], [0, 0], [0, 0.4]] * 2), "exact": False}
    stored |= {"offset": np.array([0.6, 0]), "forced_split": none, "forced_marker": none, "forced_right": none > 0}
    part = {"feature": np.array([-1]), "edge": np.zeros(1), "weights": np.array([[weight]]), "ball": np.zeros(1)}
    part |= {"facts": np.array([3]), "fact_tree": np.zeros(3, int), "fact_feature": np.zeros(3, int)}
    part |= {"fact_edge": np.full(3, 9.0), "fact_right": np.ones(3, bool), "fact_price": prices}
    model = Model("trees", packed(stored))
    with pytest.raises(Rejected, match="too weak"):
        model.replay(proof_file(model.digest, "", [part]), {"x": [-0.5], "label": 0, "norm": math.inf, "eps": 1})


def too_tight(patch):
    solve, cheapest = relaxation.Relaxation.solve, separable.Space.cheapest
    patch.setattr(relaxation.Relaxation, "solve", lambda *given: replace(found := solve(*given), bound=found.bound - 3))
    patch.setattr(
        separable.Space, "cheapest", lambda *given: (lambda move, least: (move, least + 0.2))(*cheapest(*given))
    )


def half_a_region(patch):
    halves, cheapest = branching._halves, separable.Space.cheapest
    patch.setattr(branching, "_halves", lambda *given: halves(*given)[:1])
    patch.setattr(separable.Space, "cheapest", lambda *given: cheapest(*given[:-2], given[-2] / 2, given[-1] / 2))


@pytest.mark.parametrize("fault", [too_tight, half_a_region])
def test_the_false_proofs_of_a_faulty_prover_are_rejected(subject, fault, monkeypatch):
    fault(monkeypatch)
    monkeypatch.setattr("sepbench_verifiers.trees.duel.Duel.climb", lambda duel, *_: (duel.home, 1))
    written = 0
    for false in false_claims(subject):
        model, proof, _ = subject.prove(false)
        if proof is not None:
            written += 1
            with pytest.raises(Rejected):
                model.replay(proof, false)
    assert written


@pytest.mark.parametrize(
    "flaw", [{"centres": np.array([[0.0], [np.nan], [1.0]])}, {"labels": np.array([[0], [0], [1]])}]
)
def test_a_malformed_model_does_not_hide_the_cell_of_a_wrong_label(flaw):
    stored = {"centres": np.array([[0.0], [9.0], [1.0]]), "labels": np.array([0, 0, 1]), "radius": None}
    part = {"cells": np.zeros(0, int), "shields": np.zeros(0, int)}
    with pytest.raises(Rejected, match="model is malformed"):
        model = Model("cells", packed(stored | flaw))
        model.replay(proof_file(model.digest, "", [part]), {"x": [0.0], "label": 0, "norm": 2, "eps": 2})
