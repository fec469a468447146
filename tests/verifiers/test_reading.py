import contextlib
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from sepbench_verifiers.graph import tracing
from sepbench_verifiers.graph.capture import capture, read
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.graph.naming import named
from sepbench_verifiers.operators.base import Range
from sepbench_verifiers.operators.maxima import MaxMin
from support.architectures import ARCHITECTURES, architecture
from support.networks import NETWORKS, Net, inputs, network


def points(count):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("name", NETWORKS)
def test_graph_gives_the_outputs_of_the_module_far_from_where_it_was_checked(name):
    module, x = network(name), 6 * inputs(50, seed=1) - 3
    graph = capture(module, inputs(2), scores=False)
    assert torch.allclose(graph(x).float(), module(x), atol=1e-4)
    assert torch.allclose(graph.lowered(x), graph(x), atol=1e-9)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_intervals_of_a_point_hold_what_the_module_computes_and_little_else(name):
    module, x = architecture(name), points(60)
    graph, outputs = read(module, points(2), batches=(1, 5)).graph, module(x)
    for each in (graph, graph.lowered):
        low, high = each.intervals(Range(x.double(), x.double()))[-1]
        assert ((low <= outputs) & (outputs <= high)).all()
        assert (high - low).median() < 0.05
    assert torch.allclose(graph(x).float(), outputs, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["lstm", "encoder", "transposed"])
def test_torchscript_is_read(name):
    module = architecture(name)
    script = torch.jit.trace(module, points(1), check_trace=False)
    assert torch.allclose(capture(script, points(2))(points(9)).float(), module(points(9)), atol=1e-5)


def test_a_float64_module_is_read_with_its_own_rounding():
    module, x = architecture("layer norm").double(), points(9).double()
    low, high = capture(module, x).intervals(Range(x, x))[-1]
    assert ((low <= module(x)) & (module(x) <= high) & (high - low < 1e-7)).all()


@pytest.mark.parametrize("last", [lambda z: z.softmax(1), lambda z: z.log_softmax(1), lambda z: z.softmax(-1).log()])
def test_a_last_softmax_is_dropped_from_scores_only(last):
    layer, x = nn.Linear(16, 3), inputs(4)
    module = Net(lambda f, x: last(f[0](x)), layer)
    assert torch.allclose(capture(module, x)(x).float(), layer(x), atol=1e-6)
    assert torch.allclose(capture(module, x, scores=False)(x).float(), module(x), atol=1e-6)


def test_the_logarithm_of_a_log_softmax_is_not_dropped():
    assert capture(lambda x: x.log_softmax(1).log(), points(2))(points(2)).isnan().all()


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_upsampling_picks_the_entries_that_it_does_in_float32(mode):
    for old, new in ((2, 82), (6, 74), (2, 61), (4, 41)):
        resized = partial(nn.functional.interpolate, size=new, mode=mode)
        x = torch.arange(float(old)).view(1, 1, old)
        assert torch.equal(tracing.trace(resized, (1, old), x.dtype, x.device)(x[0]).float(), resized(x)[0])


@pytest.mark.parametrize("last", [lambda z: z.softmax(1), lambda z: 2 * z.sigmoid() - 1, torch.tanh])
def test_a_saturated_last_layer_hides_no_difference(last):
    def forward(x):
        lead = 1e4 + x[:, :1] + 100 * (len(x) > 1)
        return last(torch.cat([lead, -lead], 1))

    with pytest.raises(Unsupported, match="outputs differ"):
        read(forward, inputs(4), batches=(1, 4))


def test_a_module_that_changes_in_large_batches_or_at_one_point_is_caught():
    reading = read(lambda x: x * (1 + (len(x) >= 64)), points(4), batches=(1, 63))
    with pytest.raises(Unsupported, match="outputs differ"):
        reading.check(points(4), (1, 4096))
    reading, x = read(lambda x: x if len(x) == 1 else x.clamp(max=1e4), points(4), batches=(1, 8)), points(100)
    reading.check(x, (1, 8))
    x[77] = 1e5
    with pytest.raises(Unsupported, match="outputs differ"):
        reading.check(x, (1, 8))


def test_an_argument_that_a_rule_does_not_take_is_refused(monkeypatch):
    monkeypatch.setitem(tracing.RULES, "gelu", lambda graph, x: x.relu())
    with pytest.raises(Unsupported, match="gelu with these arguments"):
        capture(nn.GELU("tanh"), points(2))


def test_a_maximum_and_a_minimum_of_the_same_pairs_are_one_node():
    assert sum(isinstance(node.operator, MaxMin) for node in capture(network("max-min"), inputs(2)).nodes) == 1


def test_named_nodes_keep_their_names_and_the_order_of_their_entries():
    def forward(x):
        with named("first"):
            x = x.view(-1, 4, 4).mT.relu()
        with named("second"):
            return x.clamp(0.2, 0.8).flatten(1)

    graph, x = capture(forward, inputs(2)).lowered, inputs(1)
    values = {node.name: value for node, value in zip(graph.nodes, graph.values(x), strict=True) if node.name}
    assert list(values) == ["first", "second", "second:1"]
    assert torch.equal(values["first"].float(), x.view(4, 4).T.reshape(1, 16).relu())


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
        (lambda f, x: f[0](x.lgamma()), "unsupported operator: lgamma"),
        (lambda f, x: f[0](x.where(x > 0, 0)), "unsupported operator: gt"),
        (lambda f, x: f[0](x.div(2, rounding_mode="floor")), "div with rounding"),
        (lambda f, x: f[0](x.sum(1, keepdim=True, dtype=torch.float64).float() + x), "sum in torch.float64"),
        (lambda f, x: f[0](nn.functional.dropout(x)), "unsupported operator"),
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
        (lambda f, x: f[0](torch.where((x + 1e4).sqrt().isnan(), -x, x)), "steered by NaN"),
        (lambda f, x: f[0](torch.where(((x - 1e4).exp() * 0).isnan(), -x, x)), "steered by NaN"),
        (lambda f, x: f[0](x.slice_scatter(x[:, :1].double() / 3, 1, 0, 1)), "slice_scatter"),
        (lambda f, x: f[0](nn.functional.softplus(x, threshold=1e3)), "threshold above 88"),
        (lambda f, x: f[0](x) - math.inf, "not finite"),
        (lambda f, x: f[0](x[:, None].expand(-1, 2**18, -1).relu()[:, 0]), "too large"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_reason(function, reason):
    with pytest.raises(Unsupported, match=reason):
        read(Net(function, nn.Linear(16, 3)), inputs(4), batches=(1, 24))


def test_half_precision_is_not_given_the_rounding_of_float32():
    with pytest.raises(Unsupported, match="float16"):
        capture(lambda x: 3 * x, points(2).half())
