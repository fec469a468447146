"""Detects that a classifier rounds its inputs, and where the thresholds are.

Along one feature, such a classifier changes its label only at a threshold. Bisecting that feature from many
places therefore gives values on a lattice, where a smooth classifier gives a continuum.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench_attacks.extraction import survey
from sepbench_attacks.extraction.survey import Crossings, bisect
from sepbench_attacks.probe import Probe

Values = NDArray[np.float64]
_BISECTIONS = 24
_SCOUTS = 6
"""How many features are measured before the others, which they usually speak for."""
_SPOTS, _RUNGS = 20, 18
_ULP = 2.0**-23


@dataclass(frozen=True)
class Grid:
    """Feature i has thresholds at `phase[i]` + k·`step[i]`, known to within `margin[i]`. All are (d,) float64."""

    phase: Tensor
    step: Tensor
    margin: Tensor

    def snap(self, x: Tensor) -> Tensor:
        """The centre of the cell that holds `x`, in float64."""
        return self.phase + self.step * (((x - self.phase) / self.step).floor() + 0.5)


@dataclass(frozen=True)
class _Lattice:
    phase: float
    step: float
    margin: float


def find_grid(probe: Probe, crossings: Crossings, budget: int) -> Grid | None:
    """The grid, within `budget` queries; None if the classifier shows none."""
    d, span = probe.dimension, 3 * crossings.spread
    # Distant spots pin the step down over all the data. Ladders of ever closer ones find neighbouring thresholds.
    spots = crossings.ends[0, :_SPOTS]
    rungs = crossings.spread * torch.logspace(-5, -0.5, 2 * _RUNGS, device=spots.device)[:, None]
    places = torch.cat([spots, probe.in_range(spots[:2].repeat(_RUNGS, 1) + rungs * probe.normal(2 * _RUNGS, "rungs"))])
    each = len(places) * (2 + _BISECTIONS)
    budget -= 8 * d + min(d, _SCOUTS) * each
    if budget < 0:
        return None
    _, labels = _lines(probe, spots[:4], torch.arange(d, device=spots.device), span / 3)
    order = (labels[0] != labels[1]).view(d, -1).sum(1).argsort(descending=True, stable=True)
    values = _thresholds(probe, places, order[:_SCOUTS], span)
    resolution, widest = 2 * span / 2**_BISECTIONS, survey.widest(probe)
    widest = widest if widest < np.inf else 4 * span
    steps = sorted(fit.step for each in values.values() if (fit := _fit(each, resolution, widest)))
    if not steps:
        return None

    # Different steps can have a common divisor, which is no feature's own.
    shared = _fit(np.concatenate(list(values.values())), resolution, widest)
    if shared is None or steps[(len(steps) - 1) // 2] > 1.1 * shared.step:
        shared = None
        values |= _thresholds(probe, places, order[_SCOUTS : _SCOUTS + budget // each], span)
    smooth = _Lattice(0.0, probe.radii(probe.setting.threat.reach)[0] / 256, 0.0)
    lattices = [shared or _fit(values.get(i, np.empty(0)), resolution, widest) or smooth for i in range(d)]
    rows = [(lattice.phase, lattice.step, lattice.margin) for lattice in lattices]
    return Grid(*torch.tensor(rows, dtype=torch.float64, device=spots.device).T)


def _lines(probe: Probe, places: Tensor, features: Tensor, span: float) -> tuple[Tensor, Tensor]:
    """Segments (2, features·places, d) that reach `span` each way along a feature, and their ends' labels."""
    axes = torch.nn.functional.one_hot(features, probe.dimension)[:, None] * span
    ends = probe.in_range(torch.stack([places - axes, places + axes]).flatten(1, 2))
    return ends, probe.target(ends.flatten(0, 1)).view(2, -1)


def _thresholds(probe: Probe, places: Tensor, features: Tensor, span: float) -> dict[int, Values]:
    """For each feature, values of it at which the label changes."""
    ends, labels = _lines(probe, places, features, span)
    changes = labels[0] != labels[1]
    along = features.repeat_interleave(len(places))[changes]
    ends, _ = bisect(probe, ends[:, changes], labels[:, changes], _BISECTIONS)
    values = ends[:, torch.arange(len(along)), along].double().mean(0)
    return {i: values[along == i].cpu().numpy() for i in features.tolist()}


def _fit(values: Values, resolution: float, widest: float) -> _Lattice | None:
    """The coarsest lattice through `values`, with step `widest` if they are all one; None if there is none."""
    if len(values) < 10:
        return None
    ulp = _ULP * float(np.abs(values).max())
    noise = resolution + ulp
    gaps = np.diff(np.sort(values))
    gaps = np.sort(gaps[gaps > 2 * noise])
    if not len(gaps):
        return _Lattice(float(values.mean()), widest, 2 * noise) if np.ptp(values) <= 2 * noise else None
    # Try each fraction of the smallest gap. Every longer gap sharpens the step enough to count the next one.
    counted = np.arange(1.0, 13.0)
    steps, length = gaps[0] / counted, gaps[0]
    for gap in gaps[1:]:
        counted, length = counted + np.rint(gap / steps), length + gap
        steps = length / counted
    for rough in steps[steps > 5 * noise]:
        index = np.rint((values - values.min()) / rough)
        step = float(np.cov(index, values)[0, 1] / np.var(index, ddof=1))
        phase = float(values.mean() - step * index.mean())
        error = float(np.abs(values - phase - step * index).max())
        if error <= min(1.5 * noise, step / 6):
            return _Lattice(phase, step, 1.25 * error + ulp / 2 + resolution)
    return None
