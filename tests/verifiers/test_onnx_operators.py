"""Every translated operator is right or refused: on the onnx package's own node tests, and beside onnxruntime."""

import collections
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

from sepbench_verifiers.graph.onnx import OnnxModule, Untranslatable
from sepbench_verifiers.graph.onnx.operators import OPERATORS


def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [case for case in cases if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS]


def translated(case):
    """Its outputs with every input made a constant, so that operators on integers are tried too."""
    model, (inputs, _) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    for declared, value in zip(model.graph.input, inputs, strict=True):
        if not isinstance(value, np.ndarray | np.generic):
            raise Untranslatable("not a plain tensor")
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
    model.graph.input.append(helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
    return list(OnnxModule(model, [each.name for each in model.graph.output[:1]])(torch.zeros(1)).values())


def test_the_onnx_packages_node_tests_are_right_or_refused():
    right, wrong = collections.Counter(), []
    for case in node_tests():
        try:
            (found,) = translated(case)
        except Untranslatable:
            continue
        expected = case.data_sets[0][1][0]
        expected = numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else expected
        tolerance = 4e-3 if expected.dtype == np.float16 else case.rtol
        alike = found.shape == expected.shape and found.numpy().dtype == expected.dtype
        if alike and np.allclose(found.numpy(), expected, tolerance, tolerance / 100, equal_nan=True):
            right[case.model.graph.node[0].op_type] += 1
        else:
            wrong.append(case.name)
    assert not wrong
    assert set(OPERATORS) - set(right) <= {"Cast", "CastLike"}  # Their tests hold no plain arrays.
    assert right.total() > 600


def one_node(node, shape, opset=19, **constants):
    graph = helper.make_graph(
        [node],
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def drawn(kind, rng):
    """A node of that kind with random attributes, the shape of its input, and its constants."""

    def some(low, high, count=2):
        return rng.integers(low, high + 1, count).tolist()

    def weights(*shape):
        return rng.normal(size=shape).astype("f4") / 2

    shape, sliding = [2, 2, *some(6, 9)], {"strides": some(1, 3), "dilations": some(1, 2), "pads": some(0, 1, 4)}
    if kind.endswith("Pool"):
        more = {"count_include_pad": 1, "dilations": [1, 1]} if kind == "AveragePool" and some(0, 1)[0] else {}
        return sliding | more | {"kernel_shape": some(2, 3), "ceil_mode": some(0, 1)[0]}, shape, {}
    if kind.startswith("Conv"):
        return sliding | {"group": 2}, shape, {"w": weights(2, 1, *some(2, 3)), "b": weights(2)}
    if kind == "Resize":
        options = {
            "mode": rng.choice(["nearest", "linear", "cubic"]),
            "nearest_mode": rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
            "coordinate_transformation_mode": rng.choice(["asymmetric", "half_pixel", "align_corners"]),
        }
        return options, shape, {"": None, " ": None, "sizes": np.array([2, 2, *some(2, 17)])}
    if kind == "Pad":
        return {"mode": rng.choice(["edge", "reflect"])}, shape, {"pads": np.array([0, 0, *some(0, 3)] * 2)}
    ways, gates = some(1, 2)[0], {"RNN": 3, "GRU": 9, "LSTM": 12}[kind]
    options = {"hidden_size": 3, "direction": "bidirectional" if ways == 2 else rng.choice(["forward", "reverse"])}
    options |= {"linear_before_reset": some(0, 1)[0]} if kind == "GRU" else {}
    constants = {"w": weights(ways, gates, 5), "r": weights(ways, gates, 3), "b": weights(ways, 2 * gates)}
    return options, [4, 2, 5], constants | {"": None, "h": weights(ways, 2, 3)}


@pytest.mark.parametrize(
    "kind", ["MaxPool", "AveragePool", "Conv", "ConvTranspose", "Resize", "Pad", "RNN", "GRU", "LSTM"]
)
def test_random_attributes_agree_with_onnxruntime(kind):
    rng = np.random.default_rng(0)
    for _ in range(40):
        options, shape, constants = drawn(kind, rng)
        outputs = {"RNN": ["y", "h1"], "GRU": ["y", "h1"], "LSTM": ["y", "h1", "c1"]}.get(kind, ["y"])
        node = helper.make_node(kind, ["x", *map(str.strip, constants)], outputs, **options)
        model = one_node(node, shape, **{name: value for name, value in constants.items() if value is not None})
        x = rng.normal(size=shape).astype("f4")
        expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
        for found, theirs in zip(OnnxModule(model)(torch.from_numpy(x)).values(), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), theirs, atol=2e-5, err_msg=str((options, shape, constants)))


@pytest.mark.parametrize(
    ("node", "named"),
    [
        (helper.make_node("Relu", ["x"], ["y"], novel=1), "novel"),
        (helper.make_node("Add", ["x", "x"], ["y"], broadcast=1, axis=0), "axis"),
        (helper.make_node("MaxPool", ["x"], ["y", "places"], kernel_shape=[1]), "output 2"),
        (helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[1], auto_pad="SAME"), "auto_pad"),
        (helper.make_node("Clip", ["x", "x"], ["y"]), "depend on the input"),
        (helper.make_node("Atanh", ["x"], ["y"]), "Atanh"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(node, named):
    with pytest.raises(Untranslatable, match=named):
        OnnxModule(one_node(node, [1, 1, 2]))(torch.zeros(1, 1, 2))
