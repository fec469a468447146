"""Writes down a search as it goes, and cuts each problem's proof out of that."""

from dataclasses import dataclass, field, fields, replace

import numpy as np
import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.dual import Domains, columns
from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.methods.margins import Margins
from sepbench_verifiers.methods.proofs import (
    AIM_STEPS,
    MAX_BYTES,
    SLOPE_STEPS,
    Array,
    Branches,
    Case,
    Leaves,
    Reduction,
)
from sepbench_verifiers.methods.propagation import Bounds
from sepbench_verifiers.operators.planes import Planes


def _array(values: Tensor) -> Array:
    return values.cpu().numpy()


@dataclass(eq=False)
class Record:
    """Unless it is `kept`, it only hands out numbers. The first cases are the `regions` themselves."""

    kept: bool
    regions: int
    nodes: int = 0
    size: int = 0
    splits: list[Array] = field(default_factory=list)
    """(node, neuron, child)."""
    closings: list[Array] = field(default_factory=list)
    """(node, leaf)."""
    cases: list[Case] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    batches: list[Leaves] = field(default_factory=list)
    leaves: int = 0

    def roots(self, like: Tensor) -> Tensor:
        """A new node for each entry of `like`."""
        self.nodes += len(like)
        return torch.arange(self.nodes - len(like), self.nodes, device=like.device)

    def split(self, program: Program, node: Tensor, neuron: Tensor) -> Tensor:
        """The nodes of all the negative halves, and then of the positive, as the program sees them."""
        child, flipped = self.roots(node.repeat(2))[::2], program.flipped[neuron].long()
        if self.kept:
            self.splits.append(_array(torch.stack([node, program.neuron[neuron], child], 1)))
        return torch.cat([child + flipped, child + 1 - flipped])

    def close(self, node: Tensor, leaf: Tensor) -> None:
        if self.kept:
            self.closings.append(_array(torch.stack([node, leaf], 1)))

    def case(self, parent: int, clause: int, *claims: Tensor) -> int:
        if self.kept:
            self.cases.append(Case(parent, clause, *map(_array, claims)))
        return self.regions + len(self.cases) - 1

    def reduced(self, program: Program) -> None:
        """The leaves that follow are on `program`."""
        if self.kept:
            sizes = np.array([layer.weight.shape[0] for layer in program.layers], dtype=np.int64)
            self.reductions.append(Reduction(_array(program.neuron), _array(program.flipped), sizes))

    def rounded(self, domains: Domains) -> Domains:
        """With multipliers that a proof can store exactly."""
        if not self.kept:
            return domains
        grids = ((domains.multiplier.clamp(min=0), SLOPE_STEPS), (domains.share, SLOPE_STEPS), (domains.aim, AIM_STEPS))
        slopes, share, aim = ((each * steps).round_().div_(steps) for each, steps in grids)
        return replace(domains, multiplier=slopes.add_(domains.multiplier.clamp(max=0)), share=share, aim=aim)

    def leaves_of(self, program: Program, goals: Goals, domains: Domains, side: Tensor) -> Tensor:
        """Store `rounded` domains, of whose splits only those in `side` are assumed. Returns their numbers."""
        numbers = torch.zeros_like(domains.goal)
        name = program.cases.name[goals.case[domains.goal]]
        for case in name.unique().tolist() if self.kept else ():
            (chosen,) = (name == case).nonzero().T
            part = domains if len(chosen) == len(domains) else domains[chosen]
            batch = _leaves(program, goals, part, columns(side, chosen), len(self.reductions) - 1, case)
            numbers[chosen] = torch.arange(self.leaves, self.leaves + len(chosen), device=name.device)
            self.batches.append(batch)
            self.leaves += len(chosen)
            self.size += sum(np.asarray(getattr(batch, each.name)).nbytes for each in fields(batch))
        if self.size > MAX_BYTES:
            self.kept, self.batches = False, []
        return numbers

    def proof(self, plain: Branches, first: int, clause: Array, root: Array) -> Branches:
        """`plain`, with the trees at `root` and all that they rest on. The problem's clauses start at `first`."""
        neuron, child, leaf = np.full((3, self.nodes), -1)
        for node, at, halves in (each.T for each in self.splits):
            neuron[node], child[node] = at, halves
        for node, closing in (each.T for each in self.closings):
            leaf[node], neuron[node], child[node] = closing, -1, -1
        starts = np.cumsum([0, *map(len, self.batches)])

        def below(roots: Array) -> Array:
            found = [roots]
            while len(halves := child[found[-1]][child[found[-1]] >= 0]):
                found.append(np.concatenate([halves, halves + 1]))
            return np.concatenate(found)

        nodes, names = below(root), set()
        for batch in np.unique(np.searchsorted(starts, leaf[nodes][leaf[nodes] >= 0], "right") - 1):
            name = self.batches[batch].case
            while name >= self.regions and name not in names:
                names.add(name)
                name = self.cases[name - self.regions].parent
        cases = [self.cases[name - self.regions] for name in sorted(names)]
        renamed = {name: at for at, name in enumerate(sorted(names), 1)}
        nodes = np.sort(below(np.concatenate([root, *(case.root for case in cases)])))
        used = np.unique(leaf[nodes][leaf[nodes] >= 0])
        parts = np.split(used, np.searchsorted(used, starts[1:-1]))
        taken = [_taken(*each) for each in zip(self.batches, parts, starts, strict=False) if len(each[1])]
        programs = sorted({batch.reduction for batch in taken})

        def placed(values: Array, among: Array) -> Array:
            return np.where(values >= 0, np.searchsorted(among, values), -1)

        return replace(
            plain,
            clause=clause - first,
            root=placed(root, nodes),
            neuron=neuron[nodes],
            child=placed(child[nodes], nodes),
            leaf=placed(leaf[nodes], used),
            cases=tuple(
                replace(
                    c, parent=renamed.get(c.parent, 0), clause=max(-1, c.clause - first), root=placed(c.root, nodes)
                )
                for c in cases
            ),
            reductions=tuple(self.reductions[at] for at in programs),
            leaves=tuple(
                replace(
                    batch,
                    reduction=programs.index(batch.reduction),
                    case=renamed.get(batch.case, 0),
                    clause=np.maximum(-1, batch.clause - first),
                )
                for batch in taken
            ),
        )


def _leaves(program: Program, goals: Goals, domains: Domains, side: Tensor, reduction: int, case: int) -> Leaves:
    aims = (domains.aim * AIM_STEPS).to(torch.int8)
    if domains.has_cuts:
        inputs = aims.new_zeros(len(program.origin), len(domains))
        aims = torch.cat([inputs.index_copy_(0, program.moving, aims[: program.dimension]), aims[program.dimension :]])
    beta = -domains.multiplier.clamp(max=0)
    # A split no longer counts once a narrower range has fixed its neuron's sign.
    low, high = (end[:, goals.case[domains.goal[:1]]] for end in program.ends)
    beta_at, (neuron, leaf) = beta.nonzero(), (domains.side * ((low < 0) & (high > 0))).nonzero().T
    sides = (2 * domains.side - side)[neuron, leaf] * (1 - 2 * program.flipped[neuron].long())
    arrays = (
        *(each[domains.goal] for each in (goals.neuron, goals.sign, goals.clause)),
        domains.rows[goals.anchored :].T,
        *((each * SLOPE_STEPS).to(torch.uint8).T for each in (domains.multiplier.clamp(min=0), domains.share)),
        aims.T,
        beta_at.flip(1).int(),
        beta[beta_at[:, 0], beta_at[:, 1]],
        torch.stack([leaf, neuron, sides], 1).int(),
    )
    return Leaves(reduction, case, *map(_array, arrays))


def _taken(batch: Leaves, numbers: Array, start: int) -> Leaves:
    """The leaves of a `batch` that have the `numbers`, where its first has `start`."""
    rows = numbers - start
    if len(rows) == len(batch):
        return batch
    place = np.full(len(batch), -1, dtype=np.int32)
    place[rows] = np.arange(len(rows))
    beta_at, splits = (np.column_stack([place[each[:, 0]], each[:, 1:]]) for each in (batch.beta_at, batch.splits))
    dense = {
        name: getattr(batch, name)[rows] for name in ("objective", "sign", "clause", "rows", "slopes", "shares", "aims")
    }
    kept = beta_at[:, 0] >= 0
    return replace(batch, **dense, beta_at=beta_at[kept], beta=batch.beta[kept], splits=splits[splits[:, 0] >= 0])


def plain_proof(bounds: Bounds, found: Margins, problem: int) -> Branches:
    """What linear bounds alone prove of one problem."""
    own, none = found[found.owner == problem], np.zeros(0, dtype=np.int64)
    low, high = (_array(end[problem].float()) for end in bounds.neurons())
    plain = _array(own.closed.nonzero()[:, 0]), _array(own.rows[own.closed])
    slopes = (
        None if bounds.network.is_piecewise_linear else default_slopes(bounds[found.owner.new_tensor([problem])])[0]
    )
    return Branches(bounds.network.layers, low, high, *plain, none, none, none, none, none, slopes=slopes)


def default_slopes(bounds: Bounds) -> Array:
    """(n, 2, neurons) in float32: of the line below each neuron and of the line above it."""
    planes = [node.operator.relax(*bounds.inputs(at)) for at, node in bounds.network.nonlinear.items()]
    slopes = [torch.cat([side.slopes[0] for side in each.at()], 2) for each in planes if isinstance(each, Planes)]
    return _array(torch.cat(slopes).permute(1, 2, 0).float())
