"""What a proof holds, as plain arrays. Only networks of affine maps and functions of one variable have proofs.

*Neurons* are the entries of the nonlinear nodes, in order. z is a neuron's input. Clauses are numbered within their
problem.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Layers: TypeAlias = tuple[tuple[str | None, int], ...]
"""The name and the size of each nonlinear node."""

SLOPE_STEPS = 128
AIM_STEPS = 64
MAX_BYTES = 2**30
"""A proof that outgrows this is dropped, and the search goes on without it."""


@dataclass(frozen=True)
class Boxes:
    """A tree of boxes, with node 0 the region. Node i is cut where the move of its `feature[i]` is `point[i]`, into the
    lower half `child[i]` and the upper half after it; both numbers are −1 if it is not cut.

    Closing t shows that no input in the box of `node[t]` meets `clause[t]`: linear bounds put the sum of its rows, with
    the multipliers `rows[t]`, above 0. `slopes[t]` packs the slope, 0 or 1, of each ReLU's lower line. Where not all
    neurons are ReLUs, it is (2, neurons): the slopes of the lines below and above.
    """

    layers: Layers
    feature: Array
    point: Array
    child: Array
    node: Array
    clause: Array
    rows: Array
    slopes: Array


@dataclass(frozen=True)
class Reduction:
    """The `neuron`s that a program keeps, those that are `flipped`, and the `sizes` of its layers."""

    neuron: Array
    flipped: Array
    sizes: Array


@dataclass(frozen=True)
class Leaves:
    """Multipliers for k bounds in one `case`, on the program of `reduction`. Each array has k rows, or lists entries.

    Leaf i bounds `sign[i]`·z of the neuron `objective[i]` (nothing if that is −1), plus `rows[i]` times the rows of
    `clause[i]` (none if that is −1). The other arrays are indexed by the program's neurons, of which they cover the
    first layers: α·128 in `slopes`, μ·128 in `shares`, q·64 in `aims`, and β at (leaf, neuron) `beta_at`. `aims` starts
    with all the inputs. `splits` lists (leaf, neuron, side) with the side of the network's own z: ±1, or ±2 for a split
    that is not assumed, and only says which formula gives the neuron's multiplier.
    """

    reduction: int
    case: int
    objective: Array
    sign: Array
    clause: Array
    rows: Array
    slopes: Array
    shares: Array
    aims: Array
    beta_at: Array
    beta: Array
    splits: Array

    def __len__(self) -> int:
        return len(self.clause)


@dataclass(frozen=True)
class Passes:
    """`Leaves` for any functions of one variable, on the whole network. `nu` is the coefficient that each bound passes
    on to the z of each neuron, in the first layers. Each of the `splits` is assumed, and is at the point `at`."""

    case: int
    objective: Array
    sign: Array
    clause: Array
    rows: Array
    nu: Array
    splits: Array
    at: Array
    reduction: int = 0


@dataclass(frozen=True)
class Case:
    """The ranges of the case `parent`, and for each t: `sign[t]`·z ≥ `value[t]` at `neuron[t]`, by tree `root[t]`.

    They hold for inputs that meet `clause`, or for all if that is −1.
    """

    parent: int
    clause: int
    neuron: Array
    sign: Array
    value: Array
    root: Array


@dataclass(frozen=True)
class Branches:
    """Case 0 has the ranges `low` to `high`, from intervals and linear bounds, and case i is `cases[i − 1]`.

    Linear bounds close the clauses `plain`, with multipliers `plain_rows`. Each other `clause` has a tree at `root`.
    Node i of the trees splits `neuron[i]` into z ≤ 0 at `child[i]` and z ≥ 0 after it, or is closed by `leaf[i]`; the
    others are −1. Leaves are numbered through the batches. A leaf assumes only splits that are on the path to it.
    """

    layers: Layers
    low: Array
    high: Array
    plain: Array
    plain_rows: Array
    clause: Array
    root: Array
    neuron: Array
    child: Array
    leaf: Array
    cases: tuple[Case, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    leaves: tuple[Leaves | Passes, ...] = ()
    slopes: Array | None = None
    """Where not all neurons are ReLUs: (2, neurons), as in `Boxes`."""
    point: Array | None = None
    """Where the nodes are split, if not at 0."""


Proof: TypeAlias = Boxes | Branches
