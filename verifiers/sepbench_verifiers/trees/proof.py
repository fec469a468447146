"""A proof about an ensemble, as plain arrays: for each clause a tree of cases, with multipliers at its ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sepbench_verifiers.arrays import Bools, Floats, Ints

Arrays: TypeAlias = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Multipliers:
    """The `weights` of the clause's rows, and the price of the `ball` for its whole cost.

    Each other `price` is that of a fact about one `tree`: if its leaf lies on the `right` of the `edge` of a `feature`,
    or else on the left, then so does the input.
    """

    weights: Floats
    ball: float
    tree: Ints
    feature: Ints
    edge: Floats
    right: Bools
    price: Floats


@dataclass
class Case:
    """A set of inputs. It has two `parts`, up to the `edge` of a `feature` and beyond it, or else a bound closes it.

    Without `multipliers`, that bound lets each tree pick its own leaf.
    """

    feature: int = -1
    edge: float = 0.0
    parts: tuple["Case", ...] = ()
    multipliers: Multipliers | None = None

    def divide(self, feature: int, edge: float) -> tuple["Case", ...]:
        self.feature, self.edge, self.parts = feature, edge, (Case(), Case())
        return self.parts


def written_out(roots: Sequence[tuple[Case, float]], rows: int) -> Arrays:
    """From each clause's first case and the cost of its ball. Cases are listed depth first, left before right."""
    cases, pending = [], list(roots[::-1])
    while pending:
        cases.append(last := pending.pop())
        pending += [(part, last[1]) for part in last[0].parts[::-1]]
    no_ints = np.zeros(0, np.int64)
    none = Multipliers(np.zeros(rows), 0.0, no_ints, no_ints, np.zeros(0), np.zeros(0, bool), np.zeros(0))
    each = [case.multipliers or none for case, _ in cases]
    facts = {
        name: np.concatenate([getattr(one, name) for one in (none, *each)])
        for name in ("tree", "feature", "edge", "right", "price")
    }
    return {
        "feature": np.array([case.feature for case, _ in cases], dtype=np.int64),
        "edge": np.array([case.edge for case, _ in cases], dtype=np.float64),
        "weights": np.reshape([one.weights for one in each], (len(each), rows)),
        "ball": np.array(
            [one.ball and one.ball / cost for one, (_, cost) in zip(each, cases, strict=True)], dtype=np.float64
        ),
        "facts": np.array([len(one.price) for one in each], dtype=np.int64),
        **{f"fact_{name}": values for name, values in facts.items()},
    }
