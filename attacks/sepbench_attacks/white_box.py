"""The defense's own search for its errors."""

from torch import Tensor

import sepbench
from sepbench import Count, Evidence, Method, Query, Setting, Target


@sepbench.attack("white-box")
def white_box(setting: Setting, *, budget: Count = 1000) -> Method:
    """The candidates that the defense itself offers, such as an exact search of its cells.

    The search asks no queries; `budget` caps the candidates per point.
    """

    def attack(target: Target, query: Query) -> Evidence:
        candidates = target.candidates(query.x, query.y, query.bounds)
        # Anything malformed goes to the harness as it is, which names the fault.
        stacked = isinstance(candidates, Tensor) and candidates.ndim == 3
        return Evidence(candidates=candidates[:budget] if stacked else candidates)

    return Method("white-box", attack, "attack", "white-box", minimal=True, budget=budget, aware=True)
