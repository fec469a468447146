"""How far each node of a network can move, in ℓ2, when its input moves: products of Lipschitz constants.

Norms are taken between *anchors*: the input, nonlinear nodes and their sources, residual layers, and forks.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.estimators.pipeline import Floats
from sepbench_defenses.verifiers.euclidean.norms import Chain, matrix_norm
from sepbench_defenses.verifiers.graph.maps import Linear
from sepbench_defenses.verifiers.graph.nodes import Activation, Affine, Graph, Input, MaxMin, MaxPool

LARGEST = 1e30
"""Beyond this, float32 might overflow."""


@dataclass(frozen=True)
class Link:
    """A node moves by at most Σ gain·(how far that anchor moves) + Σ gain·(the rounding of that node)."""

    anchors: dict[int, float]
    roundings: dict[int, float]


@dataclass(frozen=True)
class Movement:
    """A distance of at most `slope`·‖δ‖ + `base` (n,), between float32 at x + δ and exact arithmetic at x."""

    slope: float
    base: Tensor

    def within(self, eps: float) -> Tensor:
        return self.slope * eps + self.base


@dataclass(frozen=True)
class Movements:
    """At n points: each node's exact `values`, how far it can have `moved`, and its own `rounding`."""

    values: list[Tensor]
    moved: list[Movement]
    rounding: list[Movement]

    def through(self, link: Link) -> Movement:
        parts = [(gain, self.moved[at]) for at, gain in link.anchors.items()]
        parts += [(gain, self.rounding[at]) for at, gain in link.roundings.items()]
        base = sum((gain * each.base for gain, each in parts), torch.zeros_like(self.values[0][:, 0]))
        return Movement(sum(gain * each.slope for gain, each in parts), base)


class Stretch:
    """The `links` of a graph's nodes, for steps measured in ℓ`norm`."""

    def __init__(self, graph: Graph, norm: float) -> None:
        self.graph, self.norm = graph, norm
        readers = Counter(source for node in graph.nodes for source in set(node.sources))
        self._chains: dict[int, dict[int, Chain]] = {}
        self._anchors = {at for at, node in enumerate(graph.nodes) if readers[at] > 1 or not isinstance(node, Affine)}
        self._anchors |= {node.source for node in graph.nodes if not isinstance(node, Input | Affine)}
        self.links = [Link({}, {})]
        self._gains: dict[int, list[float]] = {}
        self._magnitudes: dict[int, list[float]] = {}
        for at, node in enumerate(graph.nodes[1:], 1):
            if isinstance(node, Affine):
                self.links.append(self._affine(at, node))
            else:
                assert not isinstance(node, Input)
                self.links.append(Link({node.source: _constant(node)}, {at: 1.0}))

    def movements(self, x: Tensor) -> Movements:
        values = self.graph.values(x)
        zero = torch.zeros_like(values[0][:, 0])
        # The links from the input allow for ℓ1 themselves.
        ratio = 1.0 if self.norm == 1 else sepbench.norm_ratio(self.norm, 2, self.graph.dimension)
        found = Movements(values, [Movement(ratio, zero)], [Movement(0.0, zero)])
        for at, node in enumerate(self.graph.nodes[1:], 1):
            assert not isinstance(node, Input)
            # Rounding grows with the size of the sources, which is at most their size at x and their movement.
            growth = Link(_summed(node.sources, self._growth(at)), {})
            more, own = found.through(growth), node.rounding(*(values[source].abs() for source in node.sources))
            found.rounding.append(Movement(more.slope, more.base + torch.linalg.vector_norm(own, dim=1)))
            found.moved.append(found.through(self.links[at]))
        return found

    def safe_radii(self, x: Tensor, y: Tensor, reach: float) -> Tensor:
        """(n,) up to `reach`. The last layer is folded into each margin (Tsuzuku et al. 2018)."""
        found, last = self.movements(x), len(self.graph.nodes) - 1
        scores = found.values[last]
        margins = scores.gather(1, y[:, None]) - scores
        # A difference of two entries is at most √2 times the length of the vector.
        slope = torch.full_like(margins, math.sqrt(2) * found.moved[last].slope)
        radii = (margins - math.sqrt(2) * found.moved[last].base[:, None]) / slope
        if self._folded is not None:
            noise = found.through(Link({}, self._noise(last)))
            slope, base = torch.full_like(margins, math.sqrt(2) * noise.slope), math.sqrt(2) * noise.base[:, None]
            for anchor, matrix in self._folded.items():
                rows = x.new_tensor(matrix, dtype=torch.float64)
                labels, place = y.unique(return_inverse=True)
                apart = torch.cdist(rows[labels], rows, compute_mode="donot_use_mm_for_euclid_dist")[place]
                slope, base = (
                    slope + apart * found.moved[anchor].slope,
                    base + apart * found.moved[anchor].base[:, None],
                )
            radii = radii.fmax((margins - base) / slope)
        radius = radii.nan_to_num(0, math.inf).scatter(1, y[:, None], math.inf).amin(1) * (1 - 1e-9)
        sizes = (
            value.abs().amax(1) + each.within(reach) for value, each in zip(found.values, found.moved, strict=True)
        )
        errors = (each.within(reach) * 1e7 for each in found.rounding)
        return radius.clamp(0, reach).where(torch.stack([*sizes, *errors]).amax(0) < LARGEST, 0)

    @cached_property
    def _folded(self) -> dict[int, Floats] | None:
        """The matrices from the last anchors to the scores, each with the gain of whatever comes before it."""
        chains = self._chains.get(len(self.graph.nodes) - 1)
        if chains is None or any(math.prod(chain.matrix.shape) > 2**24 for chain in chains.values()):
            return None
        return {
            anchor: _dense(chain) * Chain.identity(chain.matrix.shape[1], chain.filter).norm
            for anchor, chain in chains.items()
        }

    def _growth(self, at: int) -> list[float]:
        node = self.graph.nodes[at]
        if isinstance(node, Affine):
            return [node.relative * gain for gain in self._magnitudes[at]]
        assert not isinstance(node, Input)
        if isinstance(node, Activation) and node.slope is not None:
            return [float(node.rounding(torch.ones_like(node.slope)[None]).max())]
        return [0.0]

    def _affine(self, at: int, node: Affine) -> Link:
        chains: dict[int, Chain] = {}
        for source, step in node.terms:
            before = {source: Chain.identity(step.inputs)} if source in self._anchors else self._chains[source]
            for anchor, chain in before.items():
                chains[anchor] = chains[anchor].plus(chain.then(step)) if anchor in chains else chain.then(step)
        self._chains[at] = chains
        steps = [(source, step, Chain.identity(step.inputs)) for source, step in node.terms]
        self._gains[at] = [0.0 if source in self._anchors else start.then(step).norm for source, step, start in steps]
        self._magnitudes[at] = [_crude_norm(step) if node.relative else 0.0 for _, step, _ in steps]
        gains = {a: chain.column_norm if a == 0 and self.norm == 1 else chain.norm for a, chain in chains.items()}
        plain = Link(gains, self._noise(at))
        if (residual := self._residual(chains, plain)) is not None:
            self._anchors.add(at)
        return residual or plain

    def _noise(self, at: int) -> dict[int, float]:
        """The gain from the rounding of each node since the last anchors."""
        roundings = {at: 1.0}
        for source, gain in zip(self.graph.nodes[at].sources, self._gains[at], strict=True):
            if source not in self._anchors:
                for inner, more in self._noise(source).items():
                    roundings[inner] = roundings.get(inner, 0.0) + gain * more
        return roundings

    def _residual(self, chains: dict[int, Chain], plain: Link) -> Link | None:
        """The link of u + Q·relu(P·u + b), where Q is nearly −Pᵀ·diag(t) with t ≥ 0 (Meunier et al. 2022).

        Its Jacobian is then I − Pᵀ·diag(t·slopes)·P, whose eigenvalues lie between 1 − ‖√t·P‖² and 1.
        """
        if len(chains) != 2 or any(chain.filter is not None for chain in chains.values()):
            return None
        (start, skip), (inner, back) = sorted(chains.items())
        relu, size = self.graph.nodes[inner], skip.matrix.shape[0]
        if not isinstance(relu, Activation) or relu.kind != "relu" or relu.slope is not None:
            return None
        ahead = self._chains.get(relu.source, {})
        if list(ahead) != [start] or ahead[start].filter is not None or skip.matrix.shape[1] != size:
            return None
        if not isinstance(back.matrix, np.ndarray) or not isinstance(p := ahead[start].matrix, np.ndarray):
            return None
        t = (-(back.matrix.T * p).sum(1) / (p * p).sum(1).clip(min=1e-300)).clip(min=0)
        rest = matrix_norm(back.matrix + p.T * t) * ahead[start].norm
        rest += matrix_norm(skip.matrix - Chain.identity(size).matrix)
        gain = max(1.0, matrix_norm(np.sqrt(t)[:, None] * p) ** 2 - 1) + rest
        if gain >= plain.anchors[start] + back.norm * self.links[relu.source].anchors[start]:
            return None
        inside = {at: back.norm * more for at, more in self._noise(relu.source).items()}
        return Link({start: gain}, plain.roundings | inside)


def _constant(node: Activation | MaxMin | MaxPool) -> float:
    """The Lipschitz constant of a nonlinear node."""
    if isinstance(node, Activation):
        leak = 0.0 if node.slope is None else float(node.slope.abs().max())
        return 0.25 if node.kind == "sigmoid" else max(1.0, leak)
    if isinstance(node, MaxMin):
        return math.sqrt(int(node.pairs.flatten().bincount().max()))
    ordered = node.windows.sort(1).values
    distinct = ordered[torch.cat([ordered[:, :1] >= 0, ordered.diff(dim=1) > 0], 1)]
    return math.sqrt(int(distinct.bincount().max()))


def _crude_norm(step: Linear) -> float:
    """Of the magnitudes of a map's entries, from one product with it and one with its transpose."""
    size = step.magnitude
    return math.sqrt(float(size.transpose(size(step.weight.new_ones(1, step.inputs))).max())) * (1 + 1e-9)


def _summed(keys: tuple[int, ...], values: list[float]) -> dict[int, float]:
    return {key: sum(value for other, value in zip(keys, values, strict=True) if other == key) for key in keys}


def _dense(chain: Chain) -> Floats:
    return np.asarray(chain.matrix if isinstance(chain.matrix, np.ndarray) else chain.matrix.toarray())
