"""Every guarantee of every operator. A new one is tested through its `examples`, and a function by being registered."""

import importlib
import inspect
import math
import pkgutil
from itertools import accumulate

import numpy as np
import pytest
import torch

import sepbench_verifiers.operators
from sepbench_verifiers.graph.graph import Graph, Input, Node
from sepbench_verifiers.operators import functions
from sepbench_verifiers.operators.affine import moved
from sepbench_verifiers.operators.base import LARGEST, UNIT, Operator, Range, gamma
from sepbench_verifiers.operators.curves import Curve
from sepbench_verifiers.operators.maps import Blocks, Conv, Dense, Gather, Scale, picked, spread
from sepbench_verifiers.operators.peaks import tangents

for module in pkgutil.iter_modules(sepbench_verifiers.operators.__path__):
    importlib.import_module(f"sepbench_verifiers.operators.{module.name}")


def kinds(base=Operator):
    for kind in base.__subclasses__():
        yield from kinds(kind)
        if not inspect.isabstract(kind):
            yield kind


EXAMPLES = {f"{kind.__name__}-{at}": each for kind in kinds() for at, each in enumerate(kind.examples())}
every = pytest.mark.parametrize("operator", EXAMPLES.values(), ids=EXAMPLES)
DOMAINS, SAMPLES = 24, 40
# The size of the middles of the ranges, and of their widths.
REGIMES = [(1, 1), (3, 0.2), (3, 10), (30, 100), (3, 0), (3, 1e-6), (1e-20, 1e-20), (1e7, 3), (1e12, 1e12), (0, 1e25)]


def boxes(size, generator):
    """Float32 ranges (n, size) of every regime. Then some of mixed scales, and some that end at whole numbers."""

    def normal():
        return torch.randn(DOMAINS, size, generator=generator)

    mixed = 10.0 ** (normal() * 8).clamp(-25, 25)
    ends = []
    for middle, width in [*REGIMES, (mixed, mixed * normal()), (1e20 * (normal() > 1) + 1, 1)]:
        first = middle * normal()
        ends.append(torch.stack([first, first + width * normal()]))
    ends.append(torch.stack([mixed * normal(), normal()]))
    ends.append((2 * torch.stack([normal(), normal()])).round() / 2)
    ends = torch.cat(ends, 1)
    ends[:, ::2] = ends[:, ::2].abs()
    return Range(ends.amin(0).double(), ends.amax(0).double())


def samples(box, generator):
    """(samples, n, size) in float32: corners, random points, and points near 0."""
    share = torch.rand(SAMPLES, *box.low.shape, generator=generator, dtype=torch.float64)
    share[: SAMPLES // 4] = share[: SAMPLES // 4].round()
    x = box.low.lerp(box.high, share)
    x[-10:], x[-1] = 8 * share[-10:] - 4, 0
    return x.clamp(*box).float()


def alone(operator):
    """The graph of the operator, with its inputs side by side."""
    size = sum(operator.inputs)
    parts = (torch.arange(end - n, end) for n, end in zip(operator.inputs, accumulate(operator.inputs), strict=True))
    inputs = [Node(moved(picked(part, size)), (0,)) for part in parts]
    return Graph((Node(Input(size, torch.device("cpu"))), *inputs, Node(operator, tuple(range(1, len(inputs) + 1)))))


def in_float32(operator, x):
    operator = operator.affine.to(torch.float32) if operator.affine and operator.affine.relative > 1e-9 else operator
    x = x.double() if operator.affine and operator.bias.dtype == torch.float64 else x
    outputs = operator(*x.flatten(0, 1).split(operator.inputs, 1)).unflatten(0, x.shape[:2])
    return outputs.double() if operator.affine else outputs.float().double()


def finite(ranges):
    return torch.stack([(each.magnitude < LARGEST).all(1) for each in ranges]).all(0)


def pulled_back(graph, ranges, columns, parameters):
    """The columns on the input, and a constant, that are below `columns` on the output."""
    waiting, constant = {len(graph.nodes) - 1: columns}, 0
    for at in range(len(graph.nodes) - 1, 0, -1):
        node, columns = graph.nodes[at], waiting.pop(at)
        inputs = [ranges[source] for source in node.sources]
        if affine := node.operator.affine:
            parts = [each.transpose(columns.flatten(1).T).T.unflatten(1, columns.shape[1:]) for each in affine.maps]
            error = affine.rounding(*inputs).expand(columns.shape[1], -1).T[..., None]
            added = (columns * affine.bias[:, None, None] - columns.abs() * error).sum(0)
        else:
            relaxation = node.operator.relax(*inputs)
            parts, added = relaxation.pull(columns, None if relaxation.start is None else parameters(relaxation.start))
        constant = constant + added
        for source, part in zip(node.sources, parts, strict=True):
            waiting[source] = waiting.get(source, 0) + part
    return waiting[0], constant


def test_every_kind_of_operator_is_tested():
    seen = {type(node.operator) for each in EXAMPLES.values() for node in alone(each).lowered.nodes}
    assert seen | {type(each) for each in EXAMPLES.values()} == set(kinds())


@every
def test_the_rounding_and_the_interval_hold_for_float32(operator):
    generator = torch.Generator().manual_seed(0)
    box, graph = boxes(sum(operator.inputs), generator), alone(operator)
    x, ranges = samples(box, generator), graph.intervals(box)
    valid = finite(ranges)
    assert valid.sum() > 3 * DOMAINS
    model, formula = in_float32(operator, x), graph(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    assert ((model - formula).abs() <= operator.rounding(*ranges[1:-1]))[:, valid].all()
    for low, high in (ranges[-1], graph.lowered.intervals(box)[-1]):
        assert not ((model < low) | (high < model))[:, valid].any()


@every
def test_linear_bounds_hold_for_float32_whatever_their_parameters(operator):
    generator = torch.Generator().manual_seed(1)
    box, graph = boxes(sum(operator.inputs), generator), alone(operator).lowered
    x, ranges, size = samples(box, generator), graph.intervals(box), operator.outputs
    model, valid = in_float32(operator, x), finite(ranges)
    columns = torch.cat([torch.eye(size), -torch.eye(size), torch.randn(size, 4, generator=generator)], 1).double()
    columns = columns[:, None].expand(-1, len(valid), -1)

    def drawn(start):
        return (2 * torch.rand(*start.shape, columns.shape[2], generator=generator).double() - 0.5).clamp(0, 1)

    for parameters in (lambda start: None, lambda start: start[..., None], drawn):
        normal, constant = pulled_back(graph, ranges, columns, parameters)
        terms = x.double().permute(0, 2, 1)[..., None] * normal
        slack = torch.einsum("snj,jnk->snk", model, columns) - terms.sum(1) - constant
        # This sum has a rounding of its own.
        assert (slack >= -1e-14 * (terms.abs().sum(1) + constant.abs()))[:, valid].all()


@every
def test_linear_bounds_close_in_on_small_ranges_and_have_gradients(operator):
    generator = torch.Generator().manual_seed(2)
    graph = alone(operator).lowered
    x = 0.3 + 1.5 * torch.rand(8, graph.dimension, generator=generator).double()
    half = torch.tensor([0.0, 1e-4] * 4).double()[:, None].expand_as(x).clone().requires_grad_()
    columns = torch.randn(operator.outputs, len(x), 3, generator=generator).double()
    normal, constant = pulled_back(graph, graph.intervals(Range(x - half, x + half)), columns, lambda start: None)
    gap = (graph(x).T[..., None] * columns).sum(0) - (x.T[..., None] * normal).sum(0) - constant
    assert (gap < 1e-4 * (1 + graph(x).abs().sum(1, keepdim=True))).all()
    if gap.requires_grad:
        assert torch.autograd.grad(gap.sum(), half)[0].isfinite().all()


@every
def test_the_lipschitz_constant_holds_and_cuts_lie_inside_the_ranges(operator):
    generator = torch.Generator().manual_seed(3)
    box = boxes(sum(operator.inputs), generator)
    ranges = alone(operator).intervals(box)[1:-1]
    for point, (low, high) in zip(operator.split(*ranges), ranges, strict=True):
        assert (point.isnan() | ((low <= point) & (point <= high) & (low < high))).all()
    if operator.lipschitz is not None:
        x = 3 * torch.randn(4000, sum(operator.inputs), generator=generator).double()
        step = torch.randn(x.shape, generator=generator).double() ** 5 / 100
        assert ((operator(x + step) - operator(x)).norm(dim=1) <= operator.lipschitz * step.norm(dim=1) + 1e-12).all()
        here, there = (operator.rounding(Range(z, z)).norm(dim=1) for z in (x, x + step))
        assert (there <= here + operator.rounding_growth * step.norm(dim=1) + 1e-15).all()


@pytest.mark.parametrize("make", functions.EXAMPLES, ids=lambda make: make.func.__name__)
def test_a_function_is_convex_or_concave_between_its_bends_and_its_lines_touch_it(make):
    function, z = make(), torch.linspace(-12, 12, 24001, dtype=torch.float64) + 1e-4
    values, slopes = tangents(function, z)
    piece = torch.bucketize(z % function.period if function.period else z, z.new_tensor(function.bends))
    for at in piece.unique():
        turns = slopes.diff()[((piece == at) & values.isfinite()).unfold(0, 2, 1).all(1)]
        assert (turns >= -1e-12).all() or (turns <= 1e-12).all()
    curve = Curve(1, function)
    for first, last in ((9000, 16000), (12100, 14000), (5000, 11900), (0, 24000)):
        if curve.interval(box := Range(z[first].view(1, 1), z[last].view(1, 1))).width.isfinite():
            inside = slice(first, last + 1)
            for sign, plane in zip((1, -1), curve.relax(box).at(), strict=True):
                gap = sign * (values[inside] - plane.slopes[0].item() * z[inside] - plane.intercept.item())
                assert 0 <= gap.min() < function.error + 3e-3 + 1e-3 * values[inside].abs().max()


@pytest.mark.parametrize("function", [functions.sign(), functions.floor(), functions.threshold(0, 1)])
def test_bounds_hold_right_beside_a_jump(function):
    z, curve = torch.tensor([-1e-30, 0, 1e-30]).double(), Curve(1, function)
    box = Range(torch.tensor([[-1e-8]]).double(), torch.tensor([[1e-8]]).double())
    assert curve.interval(box).low <= curve(z).min()
    below, above = curve.relax(box).at(torch.linspace(0, 1, 5).view(1, 1, -1))
    for sign, ((slope,), intercept) in ((1, below), (-1, above)):
        assert (sign * (curve(z)[:, None] - slope[0] * z[:, None] - intercept[0]) >= 0).all()


def test_the_rounding_holds_where_the_exponential_inside_a_celu_is_large():
    z = torch.linspace(-45, 0, 1000)[:, None]
    low, high = Curve(1, functions.elu(-0.7, 1, 1 / -0.7)).interval(Range(z.double(), z.double()))
    assert ((low <= torch.celu(z, -0.7)) & (torch.celu(z, -0.7) <= high)).all()


def test_the_error_of_very_many_roundings_is_never_negative():
    assert gamma(2**20, UNIT) == pytest.approx(1 / 15) and gamma(2**25, UNIT) == math.inf


def test_a_range_that_leaves_the_domain_has_no_interval():
    box = Range(torch.tensor([[-1e-3]]).double(), torch.tensor([[2.0]]).double())
    for function in (functions.log(), functions.power(0.5), functions.power(-1), functions.power(-2)):
        assert math.isnan(Curve(1, function).interval(box).width)


def maps(seed):
    random = np.random.default_rng(seed)

    def normal(*shape):
        return torch.from_numpy(random.normal(size=shape))

    kernel, stride, padding, dilation = (tuple(random.integers(low, 4, 2).tolist()) for low in (1, 1, 0, 1))
    groups = 1 + seed % 2
    yield Conv(normal(4, 2 // groups, *kernel), (2, 8, 9), stride, padding, dilation, groups)
    yield from (Dense(normal(4, 5)), Scale(normal(4)), Blocks(normal(2, 3), 4))
    yield Gather(normal(5, 3), torch.from_numpy(random.integers(0, 7, (5, 3))), 7)


@pytest.mark.parametrize("seed", range(12))
def test_a_map_pulls_back_any_part_of_its_outputs_as_its_matrix_does(seed):
    generator = torch.Generator().manual_seed(seed)
    for linear in maps(seed):
        matrix = linear(torch.eye(linear.inputs, dtype=torch.float64))
        rows, columns, values = linear.entries
        assert torch.allclose(torch.zeros_like(matrix).index_put((columns, rows), values, accumulate=True), matrix)
        assert torch.allclose(linear.transpose(torch.eye(linear.outputs, dtype=torch.float64)), matrix.T)
        for count in (1, 3, linear.outputs):
            support = torch.randperm(linear.outputs, generator=generator)[:count].sort().values
            columns = torch.randn(count, 5, generator=generator).double()
            assert torch.allclose(spread(*linear.pull(columns, support), linear.inputs), matrix[:, support] @ columns)
