"""The translation is held against onnxruntime, on other inputs than those that the reader tried."""

import math
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import sepbench
from sepbench_verifiers.graph.onnx.operators import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.rand(9, 3, 6, 6, generator=torch.Generator().manual_seed(0))
TASK = sepbench.Task.from_arrays(x_test=X, y_test=np.arange(9) % 3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(3, 1, 1))
        self.second = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(4, 4, 3, groups=2), nn.Hardswish())
        self.pool, self.last = nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.Linear(54, 3)

    def forward(self, x):
        h = self.first((x - 0.4) / 0.2)
        h = self.pool(torch.cat([h + self.second(h), h[:, 1:3].tanh()], 1))
        return self.last(h.view(h.size(0), -1)).log_softmax(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = nn.TransformerEncoderLayer(6, 2, 8, activation="gelu"), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(self.layer(x.flatten(1, 2).transpose(0, 1)).mean(0))


def base_of(path, task=TASK):
    return sepbench.build(task, model=str(path)).setting.base


def written(path, nodes, shape, outputs=None, **constants):
    outputs = outputs or [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(
        nodes, "g", [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)], outputs, weights
    )
    sets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=sets, ir_version=8), path)
    return path


def by_runtime(path, x):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"x": row[None]})[0] for row in x.numpy()])


@pytest.mark.parametrize(
    ("kind", "opset", "batch"), [(Residual, 11, None), (Residual, 17, {"x": {0: "n"}}), (Attention, 17, None)]
)
def test_scores_are_onnxruntimes_and_gradients_are_the_originals(tmp_path, kind, opset, batch):
    with sepbench.global_seed(0):
        module, x = kind().eval(), torch.randn(5, 3, 6, 6, requires_grad=True)
    path = tmp_path / "net.onnx"
    torch.onnx.export(module, (X[:1],), path, input_names=["x"], opset_version=opset, dynamic_axes=batch, dynamo=False)
    scores = base_of(path).logits(x.flatten(1))
    assert scores.detach().numpy() == pytest.approx(by_runtime(path, x.detach()), abs=1e-5)
    assert torch.allclose(*(torch.autograd.grad(each[:, 0].sum(), x)[0] for each in (scores, module(x))), atol=1e-5)


def test_channels_last_with_uneven_padding_as_tensorflow_writes_it(tmp_path):
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["a", "k"], ["b"], strides=[2, 2], auto_pad="SAME_UPPER"),
        helper.make_node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], pads=[0, 0, 1, 1]),
        helper.make_node("Reshape", ["c", "sides"], ["d"]),
        helper.make_node("MatMul", ["d", "w"], ["y"]),
    ]
    weights = {"k": rng.normal(size=(2, 3, 3, 3)).astype("f4"), "w": rng.normal(size=(18, 3)).astype("f4")}
    path = written(tmp_path / "net.onnx", nodes, [1, 6, 6, 3], sides=np.array([1, 18]), **weights)
    assert base_of(path).logits(X.flatten(1)).numpy() == pytest.approx(
        by_runtime(path, X.permute(0, 2, 3, 1)), abs=1e-4
    )


def test_what_is_not_translated_runs_as_a_black_box_and_says_so(tmp_path):
    nodes = [
        helper.make_node("Atan", ["x"], ["a"]),
        helper.make_node("ReduceMean", ["a"], ["y"], axes=[2, 3], keepdims=0),
    ]
    base = base_of(path := written(tmp_path / "net.onnx", nodes, [1, 3, 6, 6]))
    assert base.logits is None and base.flags == ("black-box",) and "operators Atan" in base.warnings[0]
    assert np.array_equal(base(X.flatten(1)), by_runtime(path, X).argmax(1))


SIDES = np.tile([[-1.5], [1.5]], (10, 2)).astype("f4")
"""Two clusters, far from the boundary at 0."""
LABELS = np.arange(20) % 2


@pytest.mark.parametrize(
    "wrong", [lambda x: (1.01 * x).abs(), lambda x: x.abs() + ((x > 1.6) & (x < 2))], ids=["everywhere", "in the balls"]
)
def test_a_mistranslation_behind_a_saturated_softmax_proves_nothing(tmp_path, monkeypatch, wrong):
    nodes = [
        helper.make_node("Abs", ["x"], ["a"]),
        helper.make_node("Add", ["a", "x"], ["b"]),
        helper.make_node("Gemm", ["b", "w", "c"], ["z"]),
        helper.make_node("Softmax", ["z"], ["y"]),
    ]
    weights = {"w": np.array([[-90, 90], [0, 0]], "f4"), "c": np.array([99, -99], "f4")}
    path = written(tmp_path / "net.onnx", nodes, [None, 2], **weights)
    options = {"eps": 0.3, "norm": "inf", "attacks": "none"}
    assert sepbench.evaluate(path, SIDES, LABELS, **options).adv_risk_certified[0] == 0
    monkeypatch.setitem(OPERATORS, "Abs", wrong)
    row = sepbench.evaluate(path, SIDES, LABELS, **options).iloc[0]
    assert row.risk == 0 and np.isnan(row.adv_risk_certified) and "translation-disagrees" in row["flags"]


@pytest.mark.parametrize(
    ("ending", "kind", "names", "boundary"),
    [
        ([("Greater", ["p", "level"], {}), ("Cast", [], {"to": 7})], TensorProto.INT64, [0, 1], math.log(0.25)),
        ([("Less", ["level", "p"], {})], TensorProto.BOOL, [False, True], None),
        (
            [("Concat", ["half", "z"], {"axis": 1}), ("ArgMax", [], {"axis": 1}), ("Gather", ["names"], {})],
            TensorProto.INT64,
            [7, 3],
            0,
        ),
    ],
)
def test_the_label_output_decides_and_is_what_is_certified(tmp_path, ending, kind, names, boundary):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["z"]),
        helper.make_node("Sigmoid", ["z"], ["p"]),
        helper.make_node("Neg", ["z"], ["half"]),
    ]
    for place, (operator, inputs, options) in enumerate(ending):
        result = "label" if place == len(ending) - 1 else f"step{place}"
        nodes.append(helper.make_node(operator, inputs + [f"step{place - 1}"] * (place > 0), [result], **options))
    outputs = [helper.make_tensor_value_info(*each, ["n", 1]) for each in (("p", 1), ("label", kind))]
    constants = {"w": np.array([[1], [0]], "f4"), "level": np.array(0.2, "f4"), "names": np.array([7, 3])}
    path, x = written(tmp_path / "net.onnx", nodes, ["n", 2], outputs, **constants), np.linspace(-3, 3, 80, dtype="f4")
    x, y = x.reshape(40, 2), np.repeat(names, 20)
    own = onnxruntime.InferenceSession(path).run(["label"], {"x": x})[0][:, 0]
    row = sepbench.evaluate(path, x, y, eps=0.5, norm="inf", attacks="none").iloc[0]
    assert row.risk == pytest.approx(np.mean(own != y))
    if boundary is None:
        assert np.isnan(row.adv_risk_certified)
    else:
        assert row.adv_risk_certified == pytest.approx(np.mean((own != y) | (abs(x[:, 0] - boundary) <= 0.5)))


def test_a_converted_estimator_answers_with_its_own_labels(tmp_path):
    options = {"coefficients": [1.0, 0.0, -1.0, 0.0], "intercepts": [0.0, 0.0], "classlabels_strings": ["up", "down"]}
    nodes = [helper.make_node("LinearClassifier", ["x"], ["label", "y"], domain="ai.onnx.ml", **options)]
    outputs = [helper.make_tensor_value_info(*each, None) for each in (("label", TensorProto.STRING), ("y", 1))]
    x = X.flatten(1)[:, :2] - 0.5
    task = sepbench.Task.from_arrays(x_test=x, y_test=np.where(x[:, 0] > 0, "up", "down"))
    base = base_of(written(tmp_path / "net.onnx", nodes, [None, 2], outputs), task)
    assert torch.equal(base(x), task.test.y) and torch.equal(base.scores(x).argmax(1), task.test.y)


def test_faults_name_their_cause(tmp_path, monkeypatch):
    (tmp_path / "junk.onnx").write_text("not a model")
    with pytest.raises(sepbench.InputError, match="cannot be read as ONNX"):
        base_of(tmp_path / "junk.onnx")
    path = written(tmp_path / "net.onnx", [helper.make_node("Relu", ["x"], ["y"])], [1, 5])
    with pytest.raises(sepbench.InputError, match=r"takes inputs of shape \(5,\)"):
        base_of(path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(sepbench.InputError, match=r"pip install 'sepbench\[onnx\]'"):
        base_of(path)
