import contextlib
import math

import numpy as np
import pytest
import torch
from torch import nn

import sepbench
from sepbench_defenses.verifiers.graph.capture import capture
from sepbench_defenses.verifiers.graph.maps import Conv, spread
from sepbench_defenses.verifiers.graph.nodes import MaxMin
from support.networks import NETWORKS, Net, inputs, network


@pytest.mark.parametrize("name", NETWORKS)
def test_graph_gives_the_scores_of_the_module_far_from_where_it_was_checked(name):
    module = network(name)
    x = 6 * inputs(50, seed=1) - 3
    scores, expected = capture(module, inputs(2))(x).float(), module(x)
    if name in ("softmax", "sigmoid"):
        scores = module[-1](scores)
    assert torch.allclose(scores, expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_read():
    module = network("conv")
    for script in (torch.jit.script(module), torch.jit.trace(module, inputs(2))):
        assert torch.allclose(capture(script, inputs(2))(inputs(9)).float(), module(inputs(9)), atol=1e-5)


def test_a_maximum_and_a_minimum_of_the_same_pairs_are_one_node():
    assert sum(isinstance(node, MaxMin) for node in capture(network("max-min"), inputs(2)).nodes) == 1


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_pulls_back_part_of_an_image_as_its_jacobian_does(seed):
    random = np.random.default_rng(seed)
    kernel, stride, padding, dilation = (tuple(random.integers(low, 4, 2).tolist()) for low in (1, 1, 0, 1))
    groups = 1 + seed % 2
    weight = torch.from_numpy(random.normal(size=(4, 2 // groups, *kernel)))
    conv = Conv(weight, (2, 8, 9), stride, padding, dilation, groups)
    matrix = conv(torch.eye(conv.inputs, dtype=torch.float64))
    for count in (1, 3, conv.outputs):
        support = torch.from_numpy(np.sort(random.choice(conv.outputs, count, replace=False)))
        columns = torch.from_numpy(random.normal(size=(count, 5)))
        assert torch.allclose(spread(*conv.pull(columns, support), conv.inputs), matrix[:, support] @ columns)


def caught(layers, x):
    with contextlib.suppress(Exception):
        x = x * 2 if x.numpy().sum() > 1e3 else x
    return layers[0](x)


def through_data(layers, x):
    h = x * 1
    h.data = h.data.clamp(min=-1e4)
    return layers[0](h)


def into_a_copy(layers, x):
    """With one row `contiguous` gives a view, and with more a copy."""
    h = x * 1
    h[:, :8].contiguous().clamp_(max=3)
    return layers[0](h)


NOISE = torch.Generator()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda f, x: f[0](nn.functional.gelu(x)), "unsupported operator: gelu"),
        (lambda f, x: f[0](x * x), "unsupported operator: mul of two tensors"),
        (lambda f, x: f[0](x.softmax(1)), "softmax before the last layer"),
        (lambda f, x: f[0](x.half().float()), "to torch.float16"),
        (lambda f, x: f[0](x) + x.max(1, keepdim=True).indices, "argmax"),
        (lambda f, x: f[0](x if x.sum().item() < 1e3 else -x), "reads its tensors' values"),
        (lambda f, x: f[0](x if x.tolist()[0][0] < 1e3 else -x), "reads its tensors' values"),
        (lambda f, x: f[0](torch.from_numpy(np.asarray(x))), "reads its tensors' values"),
        (caught, "reads its tensors' values"),
        (lambda f, x: f[0](x + 1e-6 * torch.randn(x.shape, generator=NOISE)), "changes from one call"),
        (lambda f, x: f[0](x + 1e-6 * torch.randn_like(x)), "unsupported operator: randn_like"),
        (through_data, "reads its tensors' values"),
        (lambda f, x: f[0](x - x.mean(0)), "outputs differ"),
        (lambda f, x: f[0](x - x.mean(0)) * 1e-9, "outputs differ"),
        (lambda f, x: f[0](x.clamp(max=3) if len(x) > 1 else x), "outputs differ"),
        (lambda f, x: f[0](x - (x.amax() - 3).relu()), "outputs differ"),
        (into_a_copy, "outputs differ"),
        (lambda f, x: f[0](x) - math.inf, "not finite"),
        (lambda f, x: f[0](x[:, None].expand(-1, 2**18, -1).relu()[:, 0]), "too large"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_reason(function, reason):
    with pytest.raises(sepbench.NotApplicable, match=reason):
        capture(Net(function, nn.Linear(16, 3)), inputs(4))


def test_a_huge_clamp_is_within_its_allowance():
    x = inputs(20)
    graph = capture(nn.Hardtanh(-1e12, 1e12), x)
    allowance = sum(node.absolute for node in graph.nodes if hasattr(node, "absolute"))
    assert 0 < (graph(x) - x).abs().max() < allowance.min() < 1e-2
