"""`sepbench prove` and `sepbench replay`, on instances whose answers a grid shows."""

import csv
import gzip
import re
import time

import numpy as np
import pytest
from onnx import helper
from PIL import Image

from sepbench_checker.replay import replay_property
from sepbench_verifiers.competition.files import BadInstance
from sepbench_verifiers.competition.solving import solve
from support.command import sepbench
from support.instances import grid, network, outputs_at, perceptron, stated


@pytest.fixture
def net(tmp_path):
    return perceptron(tmp_path / "net.onnx", (2, 10, 10, 2))


def below(net, name, shift):
    return stated(net.with_name(name), 2, 2, f"(<= Y_0 {outputs_at(net, grid(2))[:, 0].min() + shift:.6f})")


def test_an_unsat_comes_with_a_proof_that_replays_and_a_users_file_is_not_replaced(net, tmp_path):
    holds, result, proof = below(net, "p.vnnlib", -0.05), tmp_path / "result", tmp_path / "p.proof"
    result.write_text("mine")
    assert sepbench("prove", net, holds, "--out", result).code == 2 and result.read_text() == "mine"
    result.unlink()
    done = sepbench("prove", net, holds, "--out", result, "--proof", proof)
    assert (done.code, done.out, result.read_text()) == (0, "unsat\n", "unsat\n")
    replayed = sepbench("replay", proof, net, holds)
    assert replayed.code == 0 and "real arithmetic" in replayed.out
    assert sepbench("replay", proof, net, below(net, "q.vnnlib", 0.05)).code == 1
    proof.write_bytes(proof.read_bytes()[:-9])
    assert sepbench("replay", proof, net, holds).code == 2


def test_a_limit_shorter_than_the_start_up_is_a_timeout(net):
    done = sepbench("prove", net, below(net, "p.vnnlib", -0.05), "--timeout", 0.05)
    assert (done.code, done.out) == (0, "timeout\n")


def test_a_list_is_decided_resumed_and_replayed(net, tmp_path):
    below(net, "holds.vnnlib", -0.05)
    fails = below(net, "fails.vnnlib", 0.05)
    (tmp_path / "fails.vnnlib.gz").write_bytes(gzip.compress(text := fails.read_bytes()))
    fails.unlink()
    (listed := tmp_path / "instances.csv").write_text("net.onnx,holds.vnnlib,60\r\n\r\nnet.onnx, fails.vnnlib,60.0\r\n")
    command = ("prove", listed, "--out", out := tmp_path / "out", "--jobs", 2, "--proofs")
    assert sepbench(*command).code == 0 and Image.open(out / "cactus.png").width > 300
    rows = {row["answer"]: row for row in csv.DictReader((out / "results.csv").read_text().splitlines())}
    word, *pairs = (out / rows["sat"]["result"]).read_text().splitlines()
    values = [float(re.fullmatch(r"[( ]\([XY]_\d (-?[\d.]+)\)\)?", pair)[1]) for pair in pairs]
    assert word == "sat" and max(map(abs, values[:2])) <= 1
    assert outputs_at(net, [values[:2]])[0].tolist() == values[2:] and values[2] <= float(text.split()[-1].strip(b")"))
    assert sepbench("replay", out).code == 0

    below(net, "holds.vnnlib", 0.1)
    assert sepbench("replay", out).code == 1
    again = sepbench(*command)
    assert "Keeping 1 of 2" in again.err and "[2/2] sat" in again.err


def test_unions_of_boxes_and_of_conditions_and_inequalities_on_inputs(net, tmp_path):
    x = grid(2)
    y, left, diagonal = outputs_at(net, x), x[:, 0] <= -0.5, x.sum(1) <= -1
    first, second = y[left, 0].max(), (y[:, 0] - y[:, 1])[diagonal].min()
    for a, b in ((0.1, 0.1), (-0.1, 0.1), (0.1, -0.1)):
        cases = f"(and (<= X_0 -0.5) (>= Y_0 {first + a})) (and (<= (+ X_0 X_1) -1) (<= (- Y_0 Y_1) {second - b}))"
        path = stated(tmp_path / "p.vnnlib", 2, 2, f"(or {cases})")
        answer = solve(net, path, time.monotonic() + 60, proofs=True)
        assert answer.word == ("sat" if min(a, b) < 0 else "unsat")
        if answer.word == "sat":
            assert answer.inputs[0] <= -0.5 if a < 0 else sum(answer.inputs) <= -1
        else:
            replay_property(answer.proof, net.read_bytes(), path.read_bytes())


def test_a_counterexample_stays_inside_a_box_whose_ends_float32_cannot_hold(tmp_path):
    net = network(tmp_path / "net.onnx", [helper.make_node("Relu", ["x"], ["y"])], [2])
    path = stated(tmp_path / "p.vnnlib", 2, 2, "(<= X_0 0.1)", "(= X_1 0.3)", "(>= Y_0 0.0999999)")
    first, second = solve(net, path, time.monotonic() + 60).inputs
    assert 0.0999999 <= first == float(np.float32(first)) <= 0.1 and second == 0.3


def test_faults_name_their_cause(net, tmp_path):
    odd = network(tmp_path / "odd.onnx", [helper.make_node("Atanh", ["x"], ["y"])], [1, 2])
    fine, wide = stated(tmp_path / "p.vnnlib", 2, 2), stated(tmp_path / "q.vnnlib", 3, 2)
    for files, cause in {(odd, fine): "Atanh", (net, wide): "declares 3 inputs", (fine, fine): "as ONNX"}.items():
        with pytest.raises(BadInstance, match=cause):
            solve(*files, time.monotonic() + 60)
    (listed := tmp_path / "list.csv").write_text("net.onnx,p.vnnlib,5\nnet.onnx,gone.vnnlib,5\n")
    refused = sepbench("prove", listed, "--out", tmp_path / "out")
    assert refused.code == 2 and "line 2" in refused.err and "gone.vnnlib" in refused.err
