"""Small instances of the verification competition, written as its files."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def network(path, nodes, inputs, **constants):
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, inputs)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


def perceptron(path, widths, seed=0, activation="Relu"):
    rng, nodes, constants, last = np.random.default_rng(seed), [], {}, "x"
    for at, (before, after) in enumerate(pairwise(widths)):
        constants[f"w{at}"] = (rng.normal(size=(before, after)) * (2 / before) ** 0.5).astype("f4")
        constants[f"b{at}"] = rng.normal(size=after).astype("f4") / 4
        final = at == len(widths) - 2
        nodes.append(helper.make_node("Gemm", [last, f"w{at}", f"b{at}"], ["y" if final else f"z{at}"]))
        nodes += [] if final else [helper.make_node(activation, [f"z{at}"], [last := f"h{at}"])]
    return network(path, nodes, ["n", widths[0]], **constants)


def stated(path, inputs, outputs, *assertions, box=(-1, 1)):
    lines = [f"(declare-const {kind}_{at} Real)" for kind, n in (("X", inputs), ("Y", outputs)) for at in range(n)]
    for at in range(inputs if box else 0):
        lines += [f"(assert (>= X_{at} {box[0]}))", f"(assert (<= X_{at} {box[1]}))"]
    path.write_text("\n".join([*lines, *(f"(assert {each})" for each in assertions)]) + "\n")
    return path


def outputs_at(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": np.asarray(x, "f4")})[0]


def grid(dimension, side=201):
    return np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * dimension), -1).reshape(-1, dimension)
