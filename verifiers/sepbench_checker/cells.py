"""Checks a proof about a partition: an input has the label of the nearest centre, or of the first ball that holds it.

Let sᵢ = ‖x − centre i‖² − radius². In the ball's cell j, sⱼ ≤ 0 and sᵢ ≥ 0 for the earlier balls. In the nearest
centre's cell j, sⱼ ≤ sᵢ for all i. So for weights w ≥ 0 and μ ≥ 0, every input of the region that lies in cell j has

    wⱼ·sⱼ − Σ wᵢ·sᵢ + μ·(cost(x) − ε^p) ≤ 0,

where wⱼ = Σ wᵢ for nearest centres. That is a sum of parabolas, one for each feature. For each cell of a wrong label,
the proof halves the region into cases, and gives weights whose least sum is positive in each.

Nearest centres may have a `window`, to which each feature of x is clamped in sᵢ. The squares of x then cancel, so a
feature adds its cost to a term that is linear inside the window and constant outside.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sepbench_checker.files import document, require
from sepbench_checker.regions import Region
from sepbench_checker.rounding import MAX_TERMS, SLACK, TINY, Array


def read(data: bytes) -> Callable[[Region, int, int | None, dict[str, Any]], None]:
    model = document(data)
    labels, balls, radius = model["labels"], model["radius"] is not None, float(model["radius"] or 0)
    window = model.get("window", np.array([-np.inf, np.inf]))
    shaped = labels.ndim == 1 and len(labels) > 0 and model["centres"].shape[:-1] == labels.shape
    require(shaped and np.isfinite(model["centres"]).all() and radius >= 0, "its model is malformed")
    require(window.shape == (2,) and window[0] < window[1] and not (balls and "window" in model), "a bad window")

    def check(region: Region, label: int, target: int | None, part: dict[str, Any]) -> None:
        """The cell after the last is what no ball holds. It has no label."""
        require(len(region.least) == model["centres"].shape[1], "its claim does not fit the cells")
        x, unit = region.centre[:, 0], region.unit[:, 0]
        centres, (low, high) = (
            model["centres"] - x.clip(*window),
            ((end[:, 0] - x) * (1 + 2.0**-51) for end in (region.least, region.most)),
        )
        apart, reach = np.linalg.norm(centres, axis=1), float(np.linalg.norm(np.maximum(-low, high)))
        reach = min(reach, np.inf if region.norm == np.inf else region.eps * unit[low < high].max(initial=0))
        reach = reach * (1 + SLACK) + SLACK * (apart + radius + apart.min()) + TINY
        # The triangle inequality rules out the far cells, and those after a ball that holds the whole region.
        near = apart <= (radius + reach if balls else apart.min() + 2 * reach)
        wrong = np.append(near & (labels != label if target is None else labels == target), balls and target is None)
        wanted = np.flatnonzero(wrong[: np.flatnonzero(apart + reach < radius).min(initial=len(labels)) + 1])
        require(np.isin(wanted, part["cells"]).all(), "it leaves out a cell of a wrong label")
        ends, case, cases = np.append(0, part["shields"].cumsum()), 0, []
        for cell in part["cells"].tolist():
            boxes = [(low, high)]
            while boxes:
                (least, most), feature, edge = boxes.pop(), part["feature"][case], float(part["edge"][case])
                if feature >= 0:
                    require(least[feature] <= edge <= most[feature], "it splits outside its box")
                    cut = np.arange(len(x)) == feature
                    boxes += [(np.where(cut, edge, least), most), (least, np.where(cut, edge, most))]
                else:
                    shield, weight = (part[name][ends[case] : ends[case + 1]] for name in ("shield", "weight"))
                    own = float(part["own"][case] if balls else weight.sum(dtype=float)) * (cell < len(labels))
                    require(
                        cell < len(labels) + balls and len(shield) == len(weight) < MAX_TERMS, "a case is malformed"
                    )
                    require(not balls or ((shield >= 0) & (shield < cell)).all(), "a later ball hides an earlier one")
                    require(
                        own >= 0 and (weight >= 0).all() and part["ball"][case] >= 0, "it has a negative multiplier"
                    )
                    used, signed = (
                        centres[np.append(min(cell, len(labels) - 1), shield)],
                        np.append(own, -weight.astype(float)),
                    )
                    cases.append((signed, used, float(part["ball"][case]), least, most))
                case += 1
                if len(cases) == 256:
                    _bound(region, radius, window, cases)
        _bound(region, radius, window, cases)

    return check


def _bound(region: Region, radius: float, window: Array, cases: list[tuple[Array, Array, float, Array, Array]]) -> None:
    """Requires Σ signed·s + μ·(cost − ε^p) > 0 on each case's box of moves, and empties the list."""
    if not cases:
        return
    sums = [
        (w.sum(), -2 * w @ c, w @ ((c * c).sum(1) - radius**2), abs(w).sum(), abs(w) @ (c * c).sum(1), *rest)
        for w, c, *rest in cases
    ]
    curve, slope, constant, total, size, mu, low, high = (np.array(each) for each in zip(*sums, strict=True))
    whole, norm = (region.whole & (region.centre % 1 == 0))[:, 0], region.norm
    low, high = np.where(whole, np.ceil(low), low), np.where(whole, np.floor(high), high)
    paid, limit = (0.0, 0.0) if norm == np.inf else (region.unit[:, 0] ** -norm, region.eps**norm)
    kink, bend = mu[:, None] * paid * (norm == 1), mu[:, None] * paid * (norm == 2) + curve[:, None]
    # On each side of 0, a parabola is least at an end or at its vertex; among whole numbers, next to that.
    with np.errstate(over="ignore"):
        vertex = (-np.sign(slope) * (abs(slope) - kink).clip(0) / np.where(bend > 0, 2 * bend, 1)).clip(low, high)
    # Outside the window only the cost changes, which is least at 0 or at an edge.
    edges = window[:, None] - region.centre[:, 0]
    turns = [vertex, *(edge + 0 * low for edge in edges if np.isfinite(edge).all())]
    beside = [np.where(whole, way(turn), turn) for turn in turns for way in (np.floor, np.ceil)]
    moves = np.clip([low, high, 0 * low, *beside], low, high)
    seen = moves.clip(*edges) - np.clip(0, *edges)
    least = (slope * seen + bend * moves**2 + kink * abs(moves)).min(0).sum(1) + constant - mu * limit
    # No move that matters costs more than the ball allows, and |2c·δ| ≤ ‖c‖² + ‖δ‖².
    farthest = np.maximum(-low, high)
    size = 2 * size + total * (radius**2 + 2 * (farthest**2).sum(1)) + 2 * mu * limit
    require(((low > high).any(1) | (least > SLACK * size + TINY)).all(), "a bound is too weak")
    cases.clear()
