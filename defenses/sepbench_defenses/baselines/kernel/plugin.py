"""The `kernel` defense: its parameters, its search, and the choice of σ."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

import sepbench
from sepbench import Auto, Count, Positive
from sepbench_defenses.baselines.kernel.tilting import tilt
from sepbench_defenses.baselines.kernel.vote import Kernel
from sepbench_defenses.baselines.splitting import by_radius, sharpen
from sepbench_defenses.bracket import Bracket, Searched
from sepbench_defenses.objective import POINTS, Objective, require_data, subsample


@dataclass(frozen=True)
class KernelSmoothing:
    vote: Kernel
    searched: Searched
    tuned: Mapping[str, float]

    def __call__(self, x: Tensor) -> Tensor:
        return self.vote(x)

    def logits(self, x: Tensor) -> Tensor:
        return self.vote.logits(x)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        return self.searched.certify(x, y, threat)

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        return self.searched.candidates(x, y, threat)

    def chosen(self) -> Mapping[str, float]:
        return self.tuned


@sepbench.defense("kernel")
def kernel(setting: sepbench.Setting, *, sigma: Positive | Auto = "auto", points: Count = 4000) -> sepbench.Classifier:
    """The base model's vote over unlabeled data, weighted by exp(−distance²/σ).

    At most `points` unlabeled points vote.
    """
    require_data(len(setting.unlabeled), "unlabeled")
    sites = setting.unlabeled[subsample(setting.unlabeled, points)]
    labels, order = setting.base(sites).sort(stable=True)
    voting = labels != sepbench.ABSTAIN
    if not voting.any():
        raise sepbench.NotApplicable("the base model abstains on all unlabeled points. Use a model that answers.")
    exact = sites[order[voting]].double()
    origin = exact.mean(0)
    smoothed = Kernel(origin, exact - origin, labels[voting], setting.classes, setting.box, 1.0)
    tuned = {}
    if sigma == "auto":
        smoothed = _tuned(smoothed, Objective.of(setting, "sigma"), setting.threat.norm)
        tuned["sigma"] = smoothed.sigma
    else:
        smoothed = replace(smoothed, sigma=sigma)
    first, second = smoothed.logits(sites[:POINTS]).topk(2).values.T
    smoothed = replace(smoothed, temperature=max(1.0, float((first - second).median()) / 4))
    return KernelSmoothing(smoothed, Searched(partial(_search, smoothed), setting.box), tuned)


def _tuned(smoothed: Kernel, objective: Objective, norm: float) -> Kernel:
    """The best σ among the data's total variance and its divisions by powers of 4. Ties go to the smoother."""
    variance = float(smoothed.sites.square().sum(1).mean()) or 1.0
    sigmas = [float(f"{variance / 4**k:.3g}") for k in range(7)]

    def score(trial: Kernel) -> float:
        x, y = objective.points.x, objective.points.y
        return objective(trial(x) == y, trial.radius(x, y, norm))

    return min((replace(smoothed, sigma=sigma) for sigma in sigmas), key=score)


def _search(vote: Kernel, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
    x = moves.x
    return sharpen(tilt(vote, x, y, threat), partial(by_radius, vote.radius), vote, x, y, threat, vote.box)
