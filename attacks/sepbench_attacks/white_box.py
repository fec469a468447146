"""The defense's own search for its errors."""

from torch import Tensor

import sepbench
from sepbench import Count, Setting, Step, Target


@sepbench.attack("white-box")
def white_box(setting: Setting, *, budget: Count = 1000) -> Step:
    """The candidates that the defense itself offers, such as an exact search of its cells.

    The search asks no queries; `budget` caps the candidates per point.
    """

    def attack(target: Target, x: Tensor, y: Tensor, eps: float) -> Tensor:
        candidates = target.candidates(x, y)
        # Anything malformed goes to the harness as it is, which names the fault.
        return candidates[:budget] if isinstance(candidates, Tensor) and candidates.ndim == 3 else candidates

    return Step("white-box", attack, "white-box", minimal=True, budget=budget)
