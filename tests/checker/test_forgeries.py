"""Hand-made proofs of false claims, and files whose meaning is easy to mistake."""

import contextlib

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import sepbench
from sepbench_checker import reader
from sepbench_checker.files import NotReplayable, Rejected, Unreadable
from sepbench_checker.property import problems
from sepbench_checker.regions import Region
from sepbench_checker.replay import Model, replay_property
from sepbench_verifiers.proofs.files import digest, packed, proof_file
from support.instances import network, outputs_at, stated

NONE = np.zeros(0, int)


def leaves(case, rows, sign=0):
    """One leaf with no splits, which closes clause 0 or, given a `sign`, bounds neuron 0."""
    step = {"case": case, "program": 0, "clause": np.array([0]), "goal": np.array([0]), "sign": np.array([sign])}
    empty = {"beta_at": NONE.reshape(0, 2), "beta": NONE, "assumed": NONE.reshape(0, 3), "at": NONE}
    return step | empty | {"rows": np.array([[rows]])}


def replay(folder, roles, steps, root):
    """That −relu(x + 5) is never below −4.5 from −1 to 1. Node i of the tree is leaf i."""
    nodes = [("Add", ["x", "five"], ["z"]), ("Relu", ["z"], ["h"]), ("Neg", ["h"], ["y"])]
    net = network(folder / "net.onnx", [helper.make_node(*each) for each in nodes], [1, 1], five=np.float32([5]))
    assert outputs_at(net, [[0]]) < -4.5
    model, text = net.read_bytes(), stated(folder / "p.vnnlib", 1, 1, "(<= Y_0 -4.5)").read_bytes()
    part = {"splits": "neurons", "clause": NONE, "rows": np.zeros((0, 1)), "closed": np.array([0])}
    part |= {"variable": np.full(2, -1), "child": np.zeros(2, int), "point": np.zeros(2), "leaf": np.arange(2)}
    part |= {"root": np.array([root]), "programs": [{"case": 0, "roles": np.array(roles)}], "steps": steps}
    replay_property(proof_file(digest(model), digest(text), [part]), model, text)


def test_a_bound_that_is_nan_narrows_no_range(tmp_path):
    claim = {"root": np.array([0]), "goal": np.array([0]), "sign": np.array([-1]), "bound": np.array([-4.1])}
    with pytest.raises(Rejected, match="should be above 0"):
        replay(tmp_path, [1], [leaves(0, np.nan, -1), {"case": 0, "clause": 0} | claim, leaves(1, 1.0)], 1)


def test_a_program_cannot_drop_the_output(tmp_path):
    with pytest.raises(Rejected, match="a role for each neuron"):
        replay(tmp_path, [1, 0], [leaves(0, 1.0)], 0)


@pytest.mark.parametrize(
    "split",
    [
        {"feature": np.array([1, -1, -1]), "edge": np.tile([[-9.0], [9.0]], (3, 1, 1))},
        {"feature": np.array([1, -1, -1]), "edge": np.array([0.5, 0, 0], np.complex64)},
        {"feature": [1, -1, -1], "edge": np.array([0.5, 0, 0])},
    ],
)
def test_arrays_of_another_shape_or_type_split_nothing(split):
    """The stump answers 1 above 0.5. With two edges for one split, each half of the box would seem empty."""
    stump = {"children": np.array([[1, 2], [-1, -1], [-1, -1]]), "roots": np.array([0]), "split": np.zeros(3, int)}
    stump |= {"feature": np.array([1]), "edge": np.array([0.5]), "value": np.array([[0.0, 0], [1, 0], [0, 1]])}
    stump |= {f"forced_{name}": NONE for name in ("split", "marker", "right")} | {"offset": np.zeros(2)}
    data = packed(stump | {"labels": [0, 1], "rounding": 0.0, "exact": False, "inputs": 2})
    part = {f"fact_{name}": NONE for name in ("tree", "feature", "right")} | {"facts": np.zeros(3, int)}
    part |= {"fact_edge": np.zeros(0), "fact_price": np.zeros(0), "weights": np.ones((3, 1)), "ball": np.zeros(3)}
    claim = {"x": [0.0, 0.4], "label": 0, "eps": 0.3, "norm": "inf"}
    with pytest.raises(Rejected, match="malformed"):
        Model("trees", data).replay(proof_file(digest(data), "", [part | split]), claim)


@pytest.mark.parametrize("term", ["(abs Y_0)", "(exp Y_0)", "(/ 2)"])
def test_a_function_of_one_term_is_not_that_term(tmp_path, term):
    with pytest.raises(Unreadable, match="not linear"):
        problems(stated(tmp_path / "p.vnnlib", 1, 1, f"(>= {term} 1)").read_bytes())


def test_whole_numbers_and_the_statistics_of_a_batch_are_not_read_as_real_arithmetic(tmp_path):
    halved = onnx.load(network(tmp_path / "a.onnx", [helper.make_node("Div", ["x", "c"], ["y"])], [1], c=[2]))
    halved.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    node = helper.make_node("BatchNormalization", ["x", *"cccc"], ["y", "mean", "variance", "m", "v"])
    training = network(tmp_path / "b.onnx", [node], [1, 1, 4], c=np.float32([1]))
    for data in (halved.SerializeToString(), training.read_bytes()):
        with pytest.raises(NotReplayable):
            reader.read(data)


def test_an_old_opsets_attributes_are_read(tmp_path):
    """Squeezing every axis, as the latest opset would, turns the outer sum into a plain one."""
    nodes = [
        helper.make_node("Squeeze", ["x"], ["column"], axes=[0]),
        helper.make_node("Unsqueeze", ["c"], ["row"], axes=[0]),
        helper.make_node("ReduceSum", ["row"], ["sums"], axes=[0]),
        helper.make_node("Add", ["column", "sums"], ["y"]),
    ]
    model = onnx.load(network(tmp_path / "a.onnx", nodes, [1, 2, 1], c=np.float32([1, 2])))
    model.opset_import[0].version = 11
    assert reader.read(model.SerializeToString()).layers[-1].bias[:, 0].tolist() == [1, 2, 1, 2]


@pytest.mark.parametrize("scale", [2, 7 / 3, 1 / 3])
def test_a_resizing_is_read_only_where_it_repeats_entries(tmp_path, scale):
    node = helper.make_node("Resize", ["x", "", "c"], ["y"], coordinate_transformation_mode="asymmetric")
    data = network(tmp_path / "a.onnx", [node], [1, 3], c=np.float32([1, scale])).read_bytes()
    with pytest.raises(NotReplayable) if scale % 1 else contextlib.nullcontext():
        assert (reader.read(data).layers[-1].weight @ np.arange(3)).tolist() == [0, 0, 1, 1, 2, 2]


def test_a_module_that_branches_on_its_input_is_not_stored_as_one_branch():
    class Guarded(nn.Module):
        def forward(self, x):
            return -x if x.max() > 2 else x + 0

    with pytest.raises(sepbench.NotApplicable, match="unsupported operator: gt"):
        sepbench.stored_network(sepbench.Model(Guarded().eval(), 2), torch.eye(2))


def test_a_fraction_in_a_whole_feature_is_no_empty_region():
    with pytest.raises(Rejected, match="outside its box"):
        Region.claimed({"x": [0.5], "eps": 0.1, "norm": "inf", "whole": [True]})
