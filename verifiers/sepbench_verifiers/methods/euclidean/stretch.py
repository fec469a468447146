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

from sepbench_verifiers.arrays import Floats
from sepbench_verifiers.graph.graph import Graph, Unsupported
from sepbench_verifiers.methods.euclidean.spectral import Chain, matrix_norm, norm_work
from sepbench_verifiers.operators.affine import Affine
from sepbench_verifiers.operators.base import LARGEST, Range
from sepbench_verifiers.operators.maps import Linear
from sepbench_verifiers.problems.norms import L1, L2, Norm
from sepbench_verifiers.problems.problems import Problems
from sepbench_verifiers.problems.regions import Regions


@dataclass(frozen=True)
class Link:
    """A node moves by at most Σ gain·(how far that anchor moves) + Σ gain·(the rounding of that node)."""

    anchors: dict[int, float]
    roundings: dict[int, float]


@dataclass(frozen=True)
class Movement:
    """A distance of at most `slope`·ε + `base` (n,), between the model within ε of x and exact arithmetic at x."""

    slope: Tensor
    base: Tensor

    def within(self, eps: Tensor) -> Tensor:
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
        zero = torch.zeros_like(self.values[0][:, 0])
        slope = sum((gain * each.slope for gain, each in parts), zero)
        return Movement(slope, sum((gain * each.base for gain, each in parts), zero))


def stretch_work(graph: Graph) -> float:
    """Of making a `Stretch`."""
    return sum(norm_work(each) for node in graph.nodes if node.operator.affine for each in node.operator.affine.maps)


class Stretch:
    """The `links` of a graph's nodes, for moves measured in `norm`. Raises `Unsupported` if a node has none."""

    def __init__(self, graph: Graph, norm: Norm) -> None:
        self.graph, self.norm = graph, norm
        constants = {
            at: node.operator.lipschitz for at, node in enumerate(graph.nodes) if at and not node.operator.affine
        }
        if None in constants.values():
            raise Unsupported("an operator of the network has no Lipschitz constant")
        readers = Counter(source for node in graph.nodes for source in set(node.sources))
        self._anchors = {0, *constants, *(graph.nodes[at].sources[0] for at in constants)}
        self._anchors |= {at for at, count in readers.items() if count > 1}
        self._chains: dict[int, dict[int, Chain]] = {}
        self._gains: dict[int, list[float]] = {}
        self._growth: dict[int, Link] = {}
        self.links = [Link({}, {})]
        for at, node in enumerate(graph.nodes[1:], 1):
            if affine := node.operator.affine:
                self.links.append(self._affine(at, affine))
                growth = [affine.relative and affine.relative * _crude_norm(each) for each in affine.maps]
            else:
                self.links.append(Link({node.sources[0]: constants[at] or 0.0}, {at: 1.0}))
                growth = [node.operator.rounding_growth]
            self._growth[at] = Link(_summed(node.sources, growth), {})

    def movements(self, regions: Regions) -> Movements:
        values, zero = self.graph.values(regions.x), torch.zeros_like(regions.eps)
        # The links from the input allow for ℓ1 themselves.
        ratio = zero + self.norm.ratio(L2, self.graph.dimension)
        if regions.unit is not None:
            ratio *= regions.unit.where(regions.low < regions.high, 0.0).amax(1)
        found = Movements(values, [Movement(ratio, zero)], [Movement(zero, zero)])
        for at, node in enumerate(self.graph.nodes[1:], 1):
            # Rounding grows with the sources' movement. An entry that is 0 at x need not stay so, and counts.
            own = node.operator.rounding(*(Range(values[i], values[i]).widened(1e-300) for i in node.sources))
            more = found.through(self._growth[at])
            found.rounding.append(Movement(more.slope, more.base + L2.length(own)))
            found.moved.append(found.through(self.links[at]))
        return found

    def safe_radii(self, problems: Problems) -> Tensor:
        """(n,) up to ε: each excess over its Lipschitz constant, last layer included (Tsuzuku et al. 2018)."""
        regions, conditions, last = problems.regions, problems.conditions, len(self.graph.nodes) - 1
        found, owner, index, weight = self.movements(regions), conditions.owner, conditions.index, conditions.weight
        excess = (found.values[last][owner[:, None, None], index] * weight).sum(2) - conditions.limit
        pairs = weight[..., None] * weight[..., None, :]
        plain = (pairs * (index[..., None] == index[..., None, :])).sum((2, 3)).sqrt()

        def radii(*parts: tuple[Tensor, Movement]) -> Tensor:
            slope = sum(length * each.slope[owner, None] for length, each in parts)
            return (excess - sum(length * each.base[owner, None] for length, each in parts)) / slope

        best = radii((plain, found.moved[last]))
        if self._folded is not None:
            grams = {at: each[index[..., None], index[..., None, :]] * pairs for at, each in self._folded.items()}
            # The second term is for what float64 loses where rows nearly cancel.
            parts = [((g + 1e-12 * g.abs()).sum((2, 3)).sqrt(), found.moved[at]) for at, g in grams.items()]
            best = best.fmax(radii((plain, found.through(Link({}, self._noise(last)))), *parts))
        radius = regions.eps.scatter_reduce(0, owner, best.nan_to_num(0, math.inf).amax(1) * (1 - 1e-9), "amin")
        moved = zip(found.values, found.moved, strict=True)
        sizes = [value.abs().amax(1) + each.within(regions.eps) for value, each in moved]
        errors = [each.within(regions.eps) * 1e7 for each in found.rounding]
        return radius.clamp(min=0).where(torch.stack(sizes + errors).amax(0) < LARGEST, 0)

    @cached_property
    def _folded(self) -> dict[int, Tensor] | None:
        """M·Mᵀ for the matrices M from the last anchors to the outputs, each with the gain of what comes before it."""
        chains = self._chains.get(len(self.graph.nodes) - 1)
        if chains is None or any(max(each.matrix.shape) * self.graph.outputs > 2**24 for each in chains.values()):
            return None
        dense = {
            at: _dense(each) * Chain.identity(each.matrix.shape[1], each.filter).norm for at, each in chains.items()
        }
        return {at: torch.from_numpy(each @ each.T).to(self.graph.device) for at, each in dense.items()}

    def _affine(self, at: int, affine: Affine) -> Link:
        terms = list(zip(self.graph.nodes[at].sources, affine.maps, strict=True))
        chains: dict[int, Chain] = {}
        for source, step in terms:
            before = {source: Chain.identity(step.inputs)} if source in self._anchors else self._chains[source]
            for anchor, chain in before.items():
                chains[anchor] = chains[anchor].plus(chain.then(step)) if anchor in chains else chain.then(step)
        self._chains[at] = chains
        steps = [(source, step, Chain.identity(step.inputs)) for source, step in terms]
        self._gains[at] = [0.0 if source in self._anchors else start.then(step).norm for source, step, start in steps]
        gains = {a: chain.column_norm if a == 0 and self.norm == L1 else chain.norm for a, chain in chains.items()}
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
        if not relu.operator.hinge:
            return None
        ahead = self._chains.get(relu.sources[0], {})
        if list(ahead) != [start] or ahead[start].filter is not None or skip.matrix.shape[1] != size:
            return None
        if not isinstance(back.matrix, np.ndarray) or not isinstance(p := ahead[start].matrix, np.ndarray):
            return None
        t = (-(back.matrix.T * p).sum(1) / (p * p).sum(1).clip(min=1e-300)).clip(min=0)
        rest = matrix_norm(back.matrix + p.T * t) * ahead[start].norm
        rest += matrix_norm(skip.matrix - Chain.identity(size).matrix)
        gain = max(1.0, matrix_norm(np.sqrt(t)[:, None] * p) ** 2 - 1) + rest
        if gain >= plain.anchors[start] + back.norm * self.links[relu.sources[0]].anchors[start]:
            return None
        inside = {at: back.norm * more for at, more in self._noise(relu.sources[0]).items()}
        return Link({start: gain}, plain.roundings | inside)


def _crude_norm(step: Linear) -> float:
    """Of the magnitudes of a map's entries, from one product with it and one with its transpose."""
    size = step.magnitude
    return math.sqrt(float(size.transpose(size(step.weight.new_ones(1, step.inputs))).max())) * (1 + 1e-9)


def _summed(keys: tuple[int, ...], values: list[float]) -> dict[int, float]:
    return {key: sum(value for other, value in zip(keys, values, strict=True) if other == key) for key in keys}


def _dense(chain: Chain) -> Floats:
    return np.asarray(chain.matrix if isinstance(chain.matrix, np.ndarray) else chain.matrix.toarray())
