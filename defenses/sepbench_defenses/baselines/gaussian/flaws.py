"""Base models that differ from a tamer *core* only on a set too thin to hold much noise. This project's own.

If that set has mass at most m wherever the noise is centred, each class's chance is within m of what it is under the
core. So a class that leads by more than 2m under the core is the smoothed classifier's answer. Votes could never show
this of the model itself: for all they know, its flaws lie together, just where an attack would push the noise.
"""

import math
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

import sepbench
from sepbench_defenses.baselines.gaussian.noise import TAILS, Voter

OURS = ("sepbench_datasets.", "sepbench_defenses.")
"""Anyone else's word about a model would rank as proved once a built-in defense handed it on."""
MOST_MASS = 0.05
"""Of greater flaws, the model's own votes say more."""


@runtime_checkable
class Flawed(Protocol):
    def core(self, sigma: Tensor, size: Tensor) -> tuple[sepbench.Classifier, float]:
        """The core, and the most mass that the flaws have under normal noise of deviations `sigma` (d,) at any centre.

        Inputs are rounded to float32, and those that exceed `size` (d,) in a feature need not be counted.
        """


def core_of(voter: Voter, sigma: float, x: Tensor, reach: float) -> tuple[Voter, float]:
    """The core's voter, and m for centres within `reach` of the rows of `x`. Any model is its own core, with m = 0."""
    base = voter.base
    if not (isinstance(base.source, Flawed) and type(base.source).__module__.startswith(OURS)):
        return voter, 0.0
    deviations = torch.full_like(x[0], sigma, dtype=torch.float64)
    deviations[list(voter.fixed)] = 0
    core, mass = base.source.core(deviations, x.abs().amax(0).double() + reach + TAILS * deviations)
    if not mass < MOST_MASS:
        return voter, 0.0
    model = core if isinstance(core, sepbench.Model) else sepbench.Model(core, base.classes)
    # It is asked whole, as the flawed model asks it: a head in float64 or a translation may answer otherwise.
    # Rounding up pays for the noise beyond the tails.
    return replace(voter, base=model, affine=None, tail=None), math.ceil(1000 * mass + 1e-6) / 1000
