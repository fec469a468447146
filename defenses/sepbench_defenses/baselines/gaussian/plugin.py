"""The `gaussian` defense: its parameters, and the choice of those left at `auto`."""

import math
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

import sepbench
from sepbench import Auto, Positive, Probability
from sepbench_defenses.baselines.gaussian import confidence
from sepbench_defenses.baselines.gaussian.noise import Voter
from sepbench_defenses.baselines.gaussian.quadrature import MAX_DIMENSION, Plane
from sepbench_defenses.baselines.gaussian.smoothed import Smoothed, SmoothedWithLogits
from sepbench_defenses.objective import Objective

USUAL_N, MOST_AUTO_N, MOST_N = 10_000, 100_000, 10_000_000
TRIAL_N, TRIAL_ALPHA = 2048, 0.1
"""A trial's confidence bounds are about as wide as those of `USUAL_N` samples at α = 0.001."""
CHEAP, CHEAP_N = 5e4, 50_000
"""The operations for one input up to which a network gets more samples, and how many."""
Samples = Annotated[int, Field(ge=1, le=MOST_N)]


def _goals(threat: sepbench.Threat, dimension: int) -> list[float]:
    """The ℓ2 radii to certify, ascending."""
    return [eps * sepbench.norm_ratio(threat.norm, 2, dimension) for eps in threat.eps if eps]


def _last_alpha(alpha: float, radii: str) -> float:
    return alpha if radii == "full" else confidence.stages(USUAL_N, alpha)[-1][1]


def _with_spare(needed: float) -> int:
    """The fewest samples certify only unanimous votes, and with nothing to spare. This is a tenth more, rounded."""
    return int(float(f"{1.1 * needed + 1:.2g}"))


def _is_cheap(setting: sepbench.Setting) -> bool:
    """Whether more samples cost little and can add something. The cost of a black box is not known."""
    base = setting.base
    counted = base.logits is not None and base.adapted.original is None
    return counted and base.cost <= CHEAP and setting.dimension > MAX_DIMENSION


def _check(
    threat: sepbench.Threat, dimension: int, *, sigma: float | Auto, n: int | Auto, alpha: float, radii: str
) -> None:
    """Refuse a sample too small to certify the least ε; and a given `n` too small for an ε, unless `auto` is too."""
    if n != "auto" and n < (least := math.ceil(math.log2(4 / alpha))):
        raise sepbench.InputError(f"gaussian: n={n} could never give an answer at alpha={alpha:g}. Use n ≥ {least}.")
    goals, last_alpha = _goals(threat, dimension), _last_alpha(alpha, radii)
    if sigma == "auto":
        return
    most = MOST_AUTO_N if n == "auto" else n
    for eps, goal in reversed(list(zip(filter(None, threat.eps), goals, strict=True))):
        needed = confidence.samples_needed(goal / sigma, last_alpha)
        if needed > most and (goal == goals[0] or most < USUAL_N or _with_spare(min(needed, MOST_N)) <= MOST_AUTO_N):
            enough = goal / confidence.largest_radius(most, last_alpha)
            more = f"n={_with_spare(needed)}, or " if needed <= MOST_N / 2 else ""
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
    voter = Voter.of(setting.base, setting.train.x.new_zeros(1, setting.dimension), setting.box)
    _check(setting.threat, voter.dimension, sigma=sigma, n=n, alpha=alpha, radii=radii)
    seed, trial_seed = sepbench.draw_seed(setting.generator), sepbench.draw_seed(setting.generator)
    goals, last_alpha = _goals(setting.threat, voter.dimension), _last_alpha(alpha, radii)
    tuned: dict[str, float | int] = {}
    if sigma == "auto":
        least = 0.0 if n == "auto" or not goals else 1.01 * goals[-1] / confidence.largest_radius(n, last_alpha)
        size, doubt = (TRIAL_N, TRIAL_ALPHA) if n == "auto" or n > 2 * TRIAL_N else (n, alpha)
        trial = Smoothed(voter, setting.box, 1.0, size, doubt, False, trial_seed, {})
        sigma = tuned["sigma"] = _tune(setting, trial, goals, least)
    if n == "auto":
        needs = (confidence.samples_needed(goal / sigma, last_alpha) for goal in goals)
        sizes = (min(_with_spare(need), MOST_AUTO_N) for need in needs if need <= MOST_AUTO_N)
        n = tuned["n"] = max([CHEAP_N if _is_cheap(setting) else USUAL_N, *sizes])
    kind = Smoothed if setting.base.logits is None else SmoothedWithLogits
    return kind(voter, setting.box, sigma, n, alpha, radii == "full", seed, tuned, Plane(setting, sigma))


def _tune(setting: sepbench.Setting, trial: Smoothed, goals: list[float], least: float) -> float:
    """The σ ≥ `least` with the least certified risk: by factors of about 2, then of √2.

    Each σ is judged by certificates, which are confidence bounds. Shares of votes would favour a huge σ, at which
    a lucky sample looks like a long radius.
    """
    objective = Objective.of(setting, "sigma")
    if not goals:
        return _rounded(0.1 * float(setting.train.x[:4096].var(0).mean().sqrt()) or 1.0)
    points, threat = objective.points, replace(setting.threat, eps=(0.0, *setting.threat.eps))
    stages = confidence.stages(trial.n, trial.alpha)
    scores: dict[float, float] = {}

    def best_of(sigmas: list[float]) -> float:
        for sigma in map(_rounded, sigmas):
            if sigma >= least and sigma not in scores:
                radius = replace(trial, sigma=sigma).voted_radius(points.x, points.y, threat, stages)
                scores[sigma] = objective(radius > 0, radius)
        return min(sorted(scores), key=scores.__getitem__)

    low = max(goals[0] / 2.5, 1.01 * least)
    high = max(2 * goals[-1], low)
    count = min(8, round(math.log2(high / low)))
    coarse = best_of([low * (high / low) ** (k / max(count, 1)) for k in range(count + 1)])
    return best_of([coarse / math.sqrt(2), coarse * math.sqrt(2)])


def _rounded(sigma: float) -> float:
    return float(f"{sigma:.3g}")
