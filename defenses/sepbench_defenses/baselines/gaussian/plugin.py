"""The `gaussian` defense: its parameters, and the choice of those left at `auto`."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field

import sepbench
from sepbench import Auto, Positive, Probability
from sepbench_defenses.baselines.gaussian import confidence
from sepbench_defenses.baselines.gaussian.noise import Bank, Voter
from sepbench_defenses.baselines.gaussian.smoothed import Smoothed, SmoothedWithLogits
from sepbench_defenses.baselines.tuning import merit, validation_sample

USUAL_N, MOST_AUTO_N, MOST_N = 10_000, 100_000, 10_000_000
TRIAL_N = 256
ALLOWANCE = 1.001
"""The harness asks for a hair more than ε, to cover rounding."""
Samples = Annotated[int, Field(ge=1, le=MOST_N)]


def _radii(threat: sepbench.Threat, dimension: int) -> list[float]:
    """The ℓ2 radii to certify, ascending."""
    return [ALLOWANCE * eps * sepbench.norm_ratio(threat.norm, 2, dimension) for eps in threat.eps if eps]


def _last_alpha(alpha: float, radii: str) -> float:
    return alpha if radii == "full" else confidence.stages(USUAL_N, alpha)[-1][1]


def _check(
    threat: sepbench.Threat, dimension: int, *, sigma: float | Auto, n: int | Auto, alpha: float, radii: str
) -> None:
    """Refuse a sample too small to certify: the largest ε if `n` is given, and any ε if it is left at `auto`."""
    if n != "auto" and n < (least := math.ceil(math.log2(4 / alpha))):
        raise sepbench.InputError(f"gaussian: n={n} could never give an answer at alpha={alpha:g}. Use n ≥ {least}.")
    goals = _radii(threat, dimension)
    if sigma == "auto" or not goals:
        return
    place, most = (0, MOST_AUTO_N) if n == "auto" else (-1, n)
    needed = confidence.samples_needed(goals[place] / sigma, _last_alpha(alpha, radii))
    if needed > most:
        eps = [eps for eps in threat.eps if eps][place]
        enough = goals[place] / confidence.largest_radius(most, _last_alpha(alpha, radii))
        more = f"n={needed}, or " if needed <= MOST_N else ""
        raise sepbench.InputError(
            f"gaussian: n={most} can never certify eps={eps:g} in ℓ{threat.norm:g} at sigma={sigma:g}. "
            f"Use {more}sigma={enough * 1.01:.3g} or more."
        )


@sepbench.defense("gaussian", check=_check)
def gaussian(
    setting: sepbench.Setting,
    *,
    sigma: Positive | Auto = "auto",
    n: Samples | Auto = "auto",
    alpha: Probability = 0.001,
    radii: Literal["staged", "full"] = "staged",
) -> sepbench.Classifier:
    """Randomized smoothing with Gaussian noise (Cohen et al. 2019), with its probabilistic certificate.

    `radii=staged` samples until each ε is settled; `radii=full` gives each point's radius from all `n` samples.
    """
    _check(setting.threat, setting.dimension, sigma=sigma, n=n, alpha=alpha, radii=radii)
    voter = Voter.of(setting.base, setting.train.x[:1])
    seed, trial_seed = sepbench.draw_seed(setting.generator), sepbench.draw_seed(setting.generator)
    goals, last_alpha = _radii(setting.threat, setting.dimension), _last_alpha(alpha, radii)
    tuned: dict[str, float | int] = {}
    if sigma == "auto":
        least = 0.0 if n == "auto" or not goals else 1.01 * goals[-1] / confidence.largest_radius(n, last_alpha)
        sigma = tuned["sigma"] = _tune(setting, voter, goals, least, trial_seed)
    if n == "auto":
        needs = (confidence.samples_needed(goal / sigma, last_alpha) for goal in goals)
        n = tuned["n"] = int(max([USUAL_N, *(need for need in needs if need <= MOST_AUTO_N)]))
    kind = Smoothed if setting.base.logits is None else SmoothedWithLogits
    return kind(voter, setting.box, sigma, n, alpha, radii == "full", seed, tuned)


@torch.no_grad()
def _tune(setting: sepbench.Setting, voter: Voter, goals: list[float], least: float, seed: int) -> float:
    """The σ ≥ `least` with the best estimated certified accuracy: by factors of about 2, then of √2."""
    if not goals:
        return _rounded(0.1 * float(setting.train.x[:4096].var(0).mean().sqrt()) or 1.0)
    points = validation_sample(setting)
    h, ratio = voter.head(points.x), sepbench.norm_ratio(setting.threat.norm, 2, setting.dimension)
    merits: dict[float, float] = {}

    def best_of(sigmas: list[float]) -> float:
        for sigma in map(_rounded, sigmas):
            if sigma >= least and sigma not in merits:
                votes = Bank(voter, sigma, seed).votes(h, 0, TRIAL_N)[:, 1:]
                share = (votes.gather(1, points.y[:, None])[:, 0].double() + 0.5) / (TRIAL_N + 1)
                radius = sigma * torch.special.ndtri(share) / ratio
                merits[sigma] = merit(votes.argmax(1) == points.y, radius, setting.threat)
        return max(sorted(merits), key=merits.__getitem__)

    low = max(goals[0] / 2.5, 1.01 * least)
    high = max(2 * goals[-1], low)
    count = min(8, round(math.log2(high / low)))
    coarse = best_of([low * (high / low) ** (k / max(count, 1)) for k in range(count + 1)])
    return best_of([coarse / math.sqrt(2), coarse * math.sqrt(2)])


def _rounded(sigma: float) -> float:
    return float(f"{sigma:.3g}")
