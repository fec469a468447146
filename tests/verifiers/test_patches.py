"""Bounds on patches are held against those of the same network with every map written out as a matrix."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.graph.graph import Graph
from sepbench_verifiers.methods import patches
from sepbench_verifiers.methods.backward import Moves, units
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import Bounds, propagate, tighten
from sepbench_verifiers.methods.work import finish
from sepbench_verifiers.operators.base import Range
from sepbench_verifiers.operators.maps import Dense
from sepbench_verifiers.problems.regions import Regions

SHAPE = (2, 9, 12)


class Shaded(nn.Module):
    """A factor and a shift for each entry, which no convolution can absorb."""

    def forward(self, x):
        ramp = torch.linspace(-1, 2, x[0].numel()).view(x.shape[1:])
        return x * ramp + ramp.cos()


CHAINS = {
    "strided": lambda: [nn.Conv2d(2, 4, 4, 2, 1), nn.ReLU(), nn.Conv2d(4, 3, (2, 3), (1, 2), 1)],
    "dilated groups": lambda: [nn.Conv2d(2, 4, 2, 1, 3, (2, 1), 2), nn.Tanh(), nn.Conv2d(4, 6, 2, 3, 1, 2, 2)],
    "shaded": lambda: [Shaded(), nn.Conv2d(2, 3, 3, 1, 1), nn.Conv2d(3, 2, 3, 2, 2), nn.ReLU(), Shaded()],
    "one by one": lambda: [nn.Conv2d(2, 3, 1, 2, 1), nn.GELU(), nn.Conv2d(3, 3, 1)],
}
OTHERS = {
    "pooled": lambda: [nn.Conv2d(2, 3, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(3, 2, 2)],
    "reshaped": lambda: [nn.Conv2d(2, 2, 1), nn.ReLU(), nn.Flatten(), nn.Unflatten(1, (2, 12, 9)), nn.Conv2d(2, 2, 2)],
}


def written_out(network):
    def dense(operator):
        if not (affine := operator.affine):
            return operator
        return replace(affine, maps=tuple(Dense(each(torch.eye(each.inputs).double()).T) for each in affine.maps))

    return Network(Graph(tuple(replace(node, operator=dense(node.operator)) for node in network.nodes)))


@pytest.mark.parametrize(("norm", "count"), [(math.inf, 1), (math.inf, 3), (2, 3), (1, 3)])
@pytest.mark.parametrize("name", CHAINS | OTHERS)
def test_an_image_gets_the_range_that_dense_matrices_give(name, norm, count, monkeypatch):
    monkeypatch.setattr(patches, "block", lambda _: 4000)
    torch.manual_seed(0)
    module = nn.Sequential(*(CHAINS | OTHERS)[name](), nn.ReLU(), nn.Flatten()).eval()
    x = torch.rand(count, *SHAPE)
    network = Network.of(capture(module, x))
    at, owner = network.read[-1], torch.arange(count)
    assert (at in network.patch_sizes) == (name in CHAINS)
    regions = Regions.around(x.flatten(1), 0.3, norm, 0, 1, 0.5 + torch.rand(count, math.prod(SHAPE)))
    # The first feature must move. That uses up some of a ball, and must not be charged again for the padding.
    regions.low[:, 0] = regions.high[:, 0] / 2
    known, size = finish(propagate(network, regions)), network.nodes[at].size

    wide = Range(*(torch.full((count, size), end, dtype=torch.float64) for end in (-1e9, 1e9)))
    bounds, chosen = replace(known, ranges=[*known.ranges[:at], wide]), torch.rand(size, count) < 0.7
    finish(tighten(bounds, at, chosen))
    dense = Bounds(written_out(network), Moves(regions), known.ranges, known.rounding)
    for sign, end in zip((1, -1), wide, strict=True):
        part = units(torch.arange(size).expand(count, -1)[..., None], torch.tensor(float(sign)).double(), size)
        pulled = dense.below(at, part, owner)
        asked, ours = chosen.T & ((wide.high > 0) | (sign < 0)), sign * end
        assert asked.any() and (ours[~chosen.T] == -1e9).all()
        # A patch that lacks the first feature has the whole ball to itself, and the multiplier of a ball is inexact.
        loosest = (
            dense if norm == math.inf else replace(dense, moves=Moves(replace(regions, low=regions.low.clamp(max=0))))
        )
        above, below = (1e-12, 1e-12) if norm == math.inf else (1e-6, 1e-3)
        assert (ours <= dense.least(pulled, owner) + above)[asked].all()
        assert (ours >= loosest.least(pulled, owner) - below)[asked].all()
