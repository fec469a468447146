"""Writes down a search on a network of functions of one variable, and cuts each problem's proof out of that.

A bound is stored as the coefficient ν that it passes on to each neuron's input, from which a checker works it out anew.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.proofs import MAX_BYTES, Array, Branches, Case, Passes, Reduction
from sepbench_verifiers.operators.base import Range


@dataclass(eq=False)
class Record:
    """Unless it is `kept`, it only hands out numbers for the nodes of trees."""

    network: Network
    kept: bool
    nodes: int = 0
    size: int = 0
    splits: list[list[Array]] = field(default_factory=list)
    """Nodes, with their neurons, points and first children."""
    trees: defaultdict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By problem and clause, the root of the latest tree."""
    cases: defaultdict[int, list[Case]] = field(default_factory=lambda: defaultdict(list))
    leaves: defaultdict[int, list[tuple[Array, Passes]]] = field(default_factory=lambda: defaultdict(list))
    """By problem, batches of bounds with the nodes that they close."""

    def __post_init__(self) -> None:
        readers = {node.sources[0]: at for at, node in self.network.nonlinear.items()}
        # A cut of an input that two neurons share would be two cuts in a proof.
        self.kept &= len(readers) == len(self.network.nonlinear)
        self._spans = {source: self.network.spans[at] for source, at in readers.items()}

    def numbers(self, like: Tensor) -> Tensor:
        """A new node for each entry of `like`."""
        self.nodes += like.numel()
        return torch.arange(self.nodes - like.numel(), self.nodes, device=like.device).view(like.shape)

    def planted(self, owner: Tensor, clause: Tensor, node: Tensor) -> None:
        for problem, number, root in zip(owner.tolist(), clause.tolist(), node.tolist(), strict=True):
            self.trees[problem][number] = root

    def split(self, node: Tensor, entry: Tensor, point: Tensor, child: Tensor) -> None:
        """An `entry` is a place among all the nodes that are read."""
        if self.kept:
            self.splits.append([each.numpy(force=True) for each in (node, self._neurons()[entry], point, child)])

    def closed(
        self, owner: Tensor, clause: Tensor, node: Tensor, rows: Tensor, nu: Tensor, ranges: Range, whole: Range
    ) -> None:
        """Leaves, whose `ranges` were cut from the `whole`. These and `nu` cover the nodes that are read."""
        neurons = self._neurons()
        for problem in owner.unique().tolist():
            own = owner == problem
            leaf, side, entry = torch.stack([ranges.high < whole.high, ranges.low > whole.low], 1)[own].nonzero().T
            at = torch.stack(ranges[::-1], 1)[own][leaf, side, entry]
            none, splits = torch.zeros_like(clause[own]), torch.stack([leaf, neurons[entry], 2 * side - 1], 1)
            self._add(
                problem, node[own], none - 1, none, clause[own], rows[own], nu[own][:, neurons.argsort()], splits, at
            )

    def narrowed(self, at: int, entry: Tensor, bounds: Tensor, nu: Mapping[int, Tensor]) -> None:
        """In each region, `bounds` (n, 2k) on the `entry` (n, k) of a node, and on their negatives.

        `nu` is (size, n, 2k), by the node that is read.
        """
        goal = self._spans[at].start + entry.repeat(1, 2)
        sign, nodes = entry.new_tensor([1, -1]).repeat_interleave(entry.shape[1]), self.numbers(bounds)
        passed = bounds.new_zeros(max((self._spans[source].stop for source in nu), default=0), *bounds.shape)
        for source, each in nu.items():
            passed[self._spans[source]] = each
        for problem, (node, own, value) in enumerate(zip(nodes, goal, bounds, strict=True)):
            none = own.new_zeros(0, 3)
            self._add(problem, node, own, sign, 0 * own - 1, value[:, None] * 0, passed[:, problem].T, none, value[:0])
            claims = (each[value.isfinite()].numpy(force=True) for each in (own, sign, value, node))
            self.cases[problem].append(Case(len(self.cases[problem]), -1, *claims))

    def proof(self, plain: Branches, problem: int) -> Branches:
        """`plain`, with the problem's trees and all that they rest on."""
        (neuron, child, leaf), point = np.full((3, self.nodes), -1), np.zeros(self.nodes)
        for node, *columns in self.splits:
            neuron[node], point[node], child[node] = columns
        clause, root = np.array([*self.trees[problem].items()]).T
        found = [root]
        while len(halves := child[found[-1]][child[found[-1]] >= 0]):
            found.append(np.concatenate([halves, halves + 1]))
        nodes = np.sort(np.concatenate([*found, *(case.root for case in self.cases[problem])]))
        batches = [(closed, each) for closed, each in self.leaves[problem] if np.isin(closed, nodes).any()]
        closed = np.concatenate([each for each, _ in batches])
        leaf[closed] = np.arange(len(closed))
        every = np.arange(self.network.neurons)
        return replace(
            plain,
            clause=clause,
            root=np.asarray(np.searchsorted(nodes, root)),
            neuron=neuron[nodes],
            point=point[nodes],
            child=np.where(child[nodes] >= 0, np.searchsorted(nodes, child[nodes]), -1),
            leaf=leaf[nodes],
            cases=tuple(replace(case, root=np.searchsorted(nodes, case.root)) for case in self.cases[problem]),
            reductions=(Reduction(every, every < 0, np.array([size for _, size in plain.layers])),),
            leaves=tuple(each for _, each in batches),
        )

    def _neurons(self) -> Tensor:
        """The neuron of each entry of the nodes that are read."""
        spans = (self._spans[at] for at in self.network.read)
        return torch.cat([torch.arange(span.start, span.stop, device=self.network.graph.device) for span in spans])

    def _add(self, problem: int, node: Tensor, *columns: Tensor) -> None:
        *first, nu, splits, at = (each.numpy(force=True) for each in columns)
        batch = Passes(len(self.cases[problem]), *first, nu.astype(np.float32), splits, at)  # type: ignore[call-arg, arg-type]
        self.leaves[problem].append((node.numpy(force=True), batch))
        self.size += batch.nu.nbytes
        self.kept &= self.size <= MAX_BYTES
