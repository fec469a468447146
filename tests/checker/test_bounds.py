"""The checker's own bounds hold whatever a proof suggests: beside onnxruntime, grids and a linear program's optimum."""

import io
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from sepbench_checker import reader
from sepbench_checker.files import NotReplayable
from sepbench_checker.leaves import Reduced
from sepbench_checker.program import Bounds, Layer
from sepbench_checker.regions import Region
from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.proofs.hinged import Hinged
from support.instances import grid, outputs_at, perceptron

pytestmark = pytest.mark.filterwarnings("ignore")
FUNCTIONS = {"Relu": lambda z: z.clip(0), "Tanh": np.tanh, "Sigmoid": lambda z: 1 / (1 + np.exp(-z)), "": lambda z: z}


def values(layers, x):
    """Every z at the inputs (n, d), after the inputs themselves."""
    v, z = x.T, x.T
    for layer in layers:
        own = layer.weight @ v[layer.reads] + layer.bias
        v, z = np.concatenate([v, FUNCTIONS[layer.function](own)]), np.concatenate([z, own])
    return z


def test_it_loads_neither_the_prover_nor_torch():
    code = "import sys, sepbench_checker.__main__; print({'torch', 'sepbench', 'sepbench_verifiers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(2, 4, (3, 2), (2, 1), 1, (1, 2), 2), nn.BatchNorm2d(4), nn.PReLU(4))
        self.second = nn.Sequential(nn.ZeroPad2d((1, 0, 2, 0)), nn.Conv2d(4, 4, (3, 2)), nn.ReLU6())
        self.pools = nn.ModuleList([nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, count_include_pad=False)])
        self.last = nn.Linear(8, 3)

    def forward(self, x):
        h = self.first((x - 0.4) / 0.2)
        h = h + 9 * self.second(h)
        h = torch.cat([self.pools[0](h).mean((2, 3)), self.pools[1](h).amin(2).amax(2)], 1)
        return self.last(nn.functional.leaky_relu(h, 0.2))


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.conv = nn.Parameter(torch.randn(4, 7)), nn.Conv1d(4, 3, 2)

    def forward(self, x):
        h = self.conv((self.left @ x[0]).sum(0)[None].abs())
        h = torch.maximum(h[..., :2], -h[..., 2:4]).clamp(min=-0.3).transpose(1, 2)
        return torch.minimum(h.tanh(), h.sigmoid()).flatten(1)


@pytest.mark.parametrize("kind", [Images, Rows])
def test_the_checker_and_the_prover_read_the_same_neurons_and_onnxruntimes_outputs(kind):
    torch.manual_seed(0)
    module, x, file = kind(), torch.randn(6, 2, 7, 5), io.BytesIO()
    module(x)  # Gives the batch norm statistics of its own.
    torch.onnx.export(module.eval(), (x[:1],), file, input_names=["x"], dynamo=False, do_constant_folding=False)
    layers = reader.read(file.getvalue()).layers
    session, z = onnxruntime.InferenceSession(file.getvalue()), values(layers, x.flatten(1).double().numpy())
    expected = np.concatenate([session.run(None, {"x": row[None].numpy()})[0] for row in x])
    assert pytest.approx(expected, abs=1e-4) == z[layers[-1].own].T
    hinged = Hinged(onnx.load_from_string(file.getvalue()))
    graph = capture(lambda each: next(iter(hinged(each).values())), x, scores=False).lowered
    nodes = graph.values(x.flatten(1))
    theirs = torch.cat([nodes[node.sources[0]] for node in graph.nodes[1:] if not node.operator.affine], 1)
    assert pytest.approx(theirs.numpy(), abs=1e-4) == z[70 : layers[-1].own.start].T


@pytest.mark.parametrize("layer", [nn.GELU(), nn.Softmax(1), nn.MaxPool1d(3, ceil_mode=True), nn.LayerNorm(4)], ids=str)
def test_what_has_no_rule_is_not_replayable(layer):
    torch.onnx.export(layer, (torch.zeros(1, 2, 4),), file := io.BytesIO(), dynamo=False)
    with pytest.raises(NotReplayable):
        reader.read(file.getvalue(), order=True)


@pytest.mark.parametrize("function", ["Relu", "Tanh", "Sigmoid"])
def test_the_least_of_a_neurons_term_is_a_grids(function):
    rng = np.random.default_rng(0)
    c, nu, a, b = rng.normal(size=(4, 2000)) * 10.0 ** rng.integers(-2, 2, (4, 2000)) * (rng.random((4, 2000)) > 0.1)
    low, high = np.minimum(a, b), np.maximum(a, b)
    z = np.concatenate([np.linspace(low, high, 2001), [np.clip(0, low, high)]])
    truth, found = (c * FUNCTIONS[function](z) - nu * z).min(0), Layer(function, *[None] * 6).least(c, nu, low, high)
    assert (found <= truth).all() and (found >= truth - 1e-4 * (abs(c) + abs(nu))).all()


@pytest.mark.parametrize("norm", [1, 2, np.inf])
def test_the_least_of_a_linear_function_on_a_part_of_a_ball_is_a_grids(norm):
    rng, points = np.random.default_rng(1), grid(2, 401)
    for _ in range(60):
        claim = {"x": rng.uniform(-0.2, 0.2, 2), "eps": 0.6, "norm": norm, "unit": rng.uniform(0.5, 1.2, 2)}
        region, normal = Region.claimed(claim), rng.normal(size=(2, 1)) * (rng.random((2, 1)) > 0.1)
        least, most = np.sort(rng.uniform(-1, 1, (2, 2, 1)).clip(region.least, region.most), 0)
        sides = least.T + (points + 1) / 2 * (most - least).T
        inside = sides[np.linalg.norm((sides - claim["x"]) / claim["unit"], norm, axis=1) <= 0.6]
        if len(inside) > 100:
            assert not region.empty(least, most)[0]
            assert 0 <= (inside @ normal).min() - region.lowest(normal, least, most)[0] < 0.02


@pytest.mark.parametrize("activation", ["Relu", "Tanh", "Sigmoid"])
def test_no_hint_makes_a_range_or_a_leafs_bound_false(tmp_path, activation):
    rng, x, region = np.random.default_rng(2), grid(2, 81), Region.box(-np.ones((2, 1)), np.ones((2, 1)))
    for seed in range(12):
        path = perceptron(tmp_path / "net.onnx", (2, 4, 4, 2), seed, activation)
        layers, k = reader.read(path.read_bytes()).layers, 64
        z, hints = values(layers, x), {name: rng.normal(size=(8, 1)) for name in ("low", "high", "below", "above")}
        assert pytest.approx(outputs_at(path, x), abs=1e-5) == z[-2:].T
        if seed % 2 and activation == "Relu":
            hints = {}
        root = Bounds.of(layers, region, region.least, region.most, hints)
        assert (root.low <= z).all() and (z <= root.high).all()

        roles = rng.choice([-1, 1, 1, 1, 0], 8) if activation == "Relu" else np.ones(8)
        kept, outputs = roles.nonzero()[0], rng.normal(size=(2, k)) * rng.integers(2, size=k)
        assumed = np.column_stack([rng.integers(k, size=k), rng.choice(kept, k), rng.choice([-2, -1, 1, 2], k)])
        leaves = {"goal": rng.choice(kept, k), "sign": rng.integers(-1, 2, k), "assumed": assumed}
        leaves |= {"at": rng.normal(size=k) * (seed % 3 == 0), "beta_at": assumed[:, :2], "beta": rng.normal(size=k)}
        if activation == "Relu":
            leaves |= {name: rng.integers(140, size=(k, len(kept))) for name in ("alpha", "share")}
            leaves["aim"] = rng.integers(-70, 70, (k, 2 + len(kept)))
        else:
            leaves["nu"] = rng.normal(size=(k, 8)) / 4
        truth = outputs.T @ z[-2:] + leaves["sign"][:, None] * z[2 + leaves["goal"]]
        for (leaf, neuron, side), at in zip(assumed, leaves["at"], strict=True):
            truth[leaf, (abs(side) == 1) & (side * (z[2 + neuron] - at) < 0)] = np.inf
        found = Reduced.of(root, root.low, root.high, roles).lowest(root.low, root.high, outputs, leaves)
        assert np.isfinite(found).all() and (found <= truth.min(1)).all()
