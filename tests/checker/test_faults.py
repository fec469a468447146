"""Faults are planted in the prover and in its proofs. No proof of a false claim may pass."""

import copy
import gzip
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from onnx import helper

from sepbench_checker import files
from sepbench_checker.files import Rejected, Unreadable, document
from sepbench_checker.replay import replay_property
from sepbench_verifiers.competition import solving
from sepbench_verifiers.methods import verifier
from sepbench_verifiers.methods.pile import Pile
from sepbench_verifiers.operators import hinges
from sepbench_verifiers.problems.conditions import Conditions
from sepbench_verifiers.proofs.files import digest, packed
from support.instances import grid, network, outputs_at, perceptron, stated

SEEDS = range(4)


@pytest.fixture(params=["inputs", "neurons"])
def splits(request, monkeypatch):
    """With two inputs the prover would always split those."""
    if request.param == "neurons":
        monkeypatch.setattr(verifier, "SEVERAL", 0)
    else:
        monkeypatch.setattr(verifier, "_branch", lambda *_: iter(()))
    return request.param


def instance(folder, seed, activation="Relu"):
    """A network, and a property that just holds and one that just fails, as a grid shows."""
    net = perceptron(folder / "net.onnx", (2, 12, 12, 1), seed, activation)
    y = outputs_at(net, grid(2))
    least, gap = float(y.min()), float(np.ptp(y)) / 40
    return net, *(stated(folder / f"{s}.vnnlib", 2, 1, f"(<= Y_0 {least + s * gap:.9f})") for s in (-1, 1))


def proof_of(net, property_, seconds=20):
    return solving.solve(net, property_, time.monotonic() + seconds, proofs=True).proof


def passes(proof, net, property_):
    """With its digests made to fit."""
    model, text = net.read_bytes(), property_.read_bytes()
    try:
        replay_property(packed(proof | {"model": digest(model), "property": digest(text)}), model, text)
    except Rejected:
        return False
    return True


def arrays(part):
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from [each] if isinstance(each, np.ndarray) and each.size else arrays(each)


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "Sigmoid"])
def test_an_honest_proof_passes_and_no_edit_makes_it_prove_what_is_false(tmp_path, splits, activation):
    rng = np.random.default_rng(0)
    for seed in SEEDS if activation == "Relu" else SEEDS[:1]:
        net, true, false = instance(tmp_path, seed, activation)
        proof = document(proof_of(net, true))
        assert passes(proof, net, true) and not passes(proof, net, false)
        for _ in range(40):
            edited = copy.deepcopy(proof)
            for _ in range(rng.integers(1, 4)):
                array = (found := list(arrays(edited)))[rng.integers(len(found))].reshape(-1)
                chosen = slice(None) if rng.random() < 0.3 else rng.integers(len(array))
                odd = [np.nan, np.inf, -np.inf, 1e30, 0.5, -0.5] if array.dtype.kind == "f" else []
                array[chosen] = np.array(rng.choice([-1, 0, 1, 2, 100, *odd])).astype(array.dtype)
            assert not passes(edited, net, false)


def test_a_missing_leaf_a_changed_weight_and_a_wider_box_are_rejected(tmp_path, splits):
    net, true, _ = instance(tmp_path, 1)
    proof = document(proof_of(net, true))
    limit, (part,) = float(true.read_text().split()[-1].strip(")")), proof["parts"]
    assert part["splits"] == splits and len(part["variable"]) > 2
    if splits == "inputs":
        short = part | {name: part[name][:-1] for name in ("node", "clause", "rows", "lines")}
    else:
        short = part | {"leaf": np.where(np.arange(len(part["leaf"])) == part["leaf"].argmax(), -1, part["leaf"])}
    assert not passes(proof | {"parts": [short]}, net, true) and not passes(proof | {"parts": []}, net, true)

    assert outputs_at(net, 3 * grid(2)).min() < limit
    assert not passes(proof, net, stated(tmp_path / "wide.vnnlib", 2, 1, f"(<= Y_0 {limit})", box=(-3, 3)))
    rivals = [
        other
        for seed in range(2, 12)
        if outputs_at(other := perceptron(tmp_path / f"{seed}.onnx", (2, 12, 12, 1), seed), grid(2)).min() < limit
    ]
    assert rivals and not any(passes(proof, other, true) for other in rivals)


def flipped_sign(patch):
    of = Conditions.of
    patch.setattr(Conditions, "of", lambda problems: replace(found := of(problems), limit=-found.limit.abs() - 50))


def dropped_branch(patch):
    push = Pile.push
    patch.setattr(
        Pile, "push", lambda self, items, *rest: push(self, items[torch.arange(len(items) > 1, len(items))], *rest)
    )


def bound_too_tight(patch):
    chord = hinges.chord
    patch.setattr(hinges, "chord", lambda low, high: (chord(low, high)[0], chord(low, high)[1] - 3 * (high - low)))


@pytest.mark.parametrize("fault", [flipped_sign, dropped_branch, bound_too_tight])
def test_a_faulty_provers_false_proofs_are_rejected(tmp_path, monkeypatch, splits, fault):
    fault(monkeypatch)
    monkeypatch.setattr(solving, "_attacked", lambda *_: None)
    monkeypatch.setattr(solving.Judge, "__call__", lambda self, problem, inputs: inputs * np.nan)
    fooled = 0
    for seed in SEEDS:
        net, _, false = instance(tmp_path, seed)
        if proof := proof_of(net, false, 3):
            fooled += 1
            assert not passes(document(proof), net, false)
    assert fooled


@pytest.mark.parametrize("fill", [-1e9, -1e18, -3e28])
def test_a_maximum_that_is_lowered_with_no_allowance_for_rounding_is_rejected(tmp_path, fill):
    """fill + relu(x − fill) rounds to 0 near x = 0, so a careless prover has the ReLU's input at −fill exactly."""
    net = network(
        tmp_path / "net.onnx", [helper.make_node("Max", ["fill", "x"], ["y"])], [1, 1], fill=np.float32([fill])
    )
    false = stated(tmp_path / "p.vnnlib", 1, 1, "(>= Y_0 0.5)")
    assert outputs_at(net, [[1.0]]) >= 0.5
    true, none = stated(tmp_path / "q.vnnlib", 1, 1, f"(>= Y_0 {-fill})"), np.zeros(0, int)
    part = dict.fromkeys(("variable", "point", "child", "leaf", "closed", "root"), none)
    part |= {"splits": "neurons", "clause": np.zeros(1, int), "rows": np.ones((1, 1)), "programs": [], "steps": []}
    proof = {"parts": [part | {"low": np.float32([-fill]), "high": np.float32([-fill])}]}
    assert passes(proof, net, true) and not passes(proof, net, false)


def test_damaged_and_oversized_files_are_refused(tmp_path, monkeypatch):
    net, true, false = instance(tmp_path, 0)
    proof, model, text = proof_of(net, true), net.read_bytes(), true.read_bytes()
    flipped = proof[:200] + bytes([proof[200] ^ 1]) + proof[201:]
    for damaged in (b"", proof[: len(proof) // 2], flipped, model, packed(document(proof) | {"sepbench": 2})):
        with pytest.raises(Unreadable):
            replay_property(damaged, model, text)
    with pytest.raises(Rejected, match="another property"):
        replay_property(proof, model, false.read_bytes())
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(Unreadable, match="larger than"):
        replay_property(gzip.compress(bytes(2**21)), model, text)
