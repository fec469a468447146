"""Smoothing weighted by the data, which Appendix A of the paper defeats.

g(x) = argmax_c Σ exp(−‖x − z‖²/σ) over the unlabeled z with f(z) = c.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

import sepbench
from sepbench import Auto, Count, Positive
from sepbench_defenses.baselines.splitting import MAX_DIMENSION, by_radius, split_and_bound
from sepbench_defenses.bracket import Bracket
from sepbench_defenses.objective import POINTS, Objective, require_data, subsample

BLOCK = 2**18
"""Weights held at once."""
FLOOR = -60
"""Smaller exponents are raised to this, which changes no sum in float64, because underflow is slow."""
NEWTON_STEPS = 4


@dataclass(frozen=True)
class Kernel:
    """The vote of `sites` (m, d), float64 and measured from `origin`, which are sorted by their `labels`."""

    origin: Tensor
    sites: Tensor
    labels: Tensor
    classes: int
    box: sepbench.Box | None
    sigma: float
    temperature: float = 1.0
    tuned: Mapping[str, float] = field(default_factory=dict)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """Decided in float32 where rounding cannot matter, and otherwise in float64."""
        centred = x.double() - self.origin
        weights = self._weights(centred.float())
        (first, second), labels = weights.topk(2).values.log().T, weights.argmax(1)
        close = ~(first - second > 2 * self._rounding(centred, torch.float32))
        if close.any():
            labels[close] = self._weights(centred[close]).argmax(1)
        return labels

    def logits(self, x: Tensor) -> Tensor:
        """The logarithms of the classes' weights, divided by a constant so that their softmax does not saturate."""
        parts = []
        for part in (x.double() - self.origin).float().split(self._rows_at_once):
            by_class = self._exponents(part).split(self._counts, 1)
            parts.append(torch.stack([_log_sum(exponents) for exponents in by_class], 1) / self.temperature)
        scores = torch.cat(parts)
        unvoted = scores.detach().amin(1, keepdim=True).expand(-1, self.classes) - 100
        return unvoted.index_copy(1, self.labels.unique_consecutive(), scores)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        found = replace(Bracket.empty(x), radius=self.radius(x, y, threat.norm).clamp(max=threat.reach))
        if x.shape[1] <= MAX_DIMENSION:
            found = split_and_bound(by_radius(self.radius), self, x, y, threat, self.box, found)
        return sepbench.Certificate(found.radius)

    def chosen(self) -> Mapping[str, float]:
        return self.tuned

    def radius(self, x: Tensor, y: Tensor, norm: float) -> Tensor:
        """A sound radius (n,), this project's own.

        A step δ multiplies the weight w of a site z by exp(2δ·z/σ), up to a common factor. By Jensen's inequality the
        weight W of class y grows by at least exp(2δ·μ/σ), where μ is its weighted mean. So y wins while
        Σ w·exp(2‖δ‖p‖z − μ‖q/σ) < W over the sites of each other class.
        """
        radius = torch.zeros_like(y, dtype=torch.float64)
        for label, own in self._spans.items():
            others = self.labels != label
            for rows in (y == label).nonzero()[:, 0].split(self._rows_at_once):
                centred = x[rows].double() - self.origin
                exponents = self._exponents(centred)
                mean = exponents[:, own].softmax(1) @ self.sites[own]
                weight = exponents[:, own].logsumexp(1) - 4 * self._rounding(centred, torch.float64)
                apart = torch.cdist(mean, self.sites[others], p=sepbench.dual_norm(norm))
                # The matrix product behind ℓ2 distances is good to about √(rounding) of the sites' size.
                growth = 2 * (apart + 1e-6 * self._size) / self.sigma
                counts = [span.stop - span.start for other, span in self._spans.items() if other != label]
                shares = (exponents[:, others] - weight[:, None]).split(counts, 1) if counts else ()
                roots = [_last_safe(*pair) for pair in zip(shares, growth.split(counts, 1), strict=False)]
                radius[rows] = torch.stack([torch.full_like(weight, math.inf), *roots]).amin(0)
        return radius

    def _weights(self, centred: Tensor) -> Tensor:
        """(n, classes) weights in units of the heaviest site's, in the precision of `centred`."""
        weights = centred.new_zeros(len(centred), self.classes)
        for part, out in zip(centred.split(self._rows_at_once), weights.split(self._rows_at_once), strict=True):
            exponents = self._exponents(part)
            terms = exponents.sub_(exponents.amax(1, keepdim=True)).clamp_(min=FLOOR).exp_()
            for label, span in self._spans.items():
                out[:, label] = terms[:, span].sum(1)
        return weights

    def _exponents(self, centred: Tensor) -> Tensor:
        """(n, m): (‖x‖² − ‖x − z‖²)/σ."""
        offset, matrix = self._affine[centred.dtype]
        return torch.addmm(offset, centred, matrix)

    def _rounding(self, centred: Tensor, dtype: torch.dtype) -> Tensor:
        """(n,): a bound on the error of a log weight computed in `dtype`."""
        exponent = (2 * sepbench.length(centred, 2) + self._size) * self._size / self.sigma
        return torch.finfo(dtype).eps * ((centred.shape[1] + 8) * exponent + len(self.sites))

    @cached_property
    def _affine(self) -> dict[torch.dtype, tuple[Tensor, Tensor]]:
        offset, matrix = -self.sites.square().sum(1) / self.sigma, (2 * self.sites / self.sigma).T.contiguous()
        return {dtype: (offset.to(dtype), matrix.to(dtype)) for dtype in (torch.float32, torch.float64)}

    @property
    def _rows_at_once(self) -> int:
        return max(64, BLOCK // len(self.sites))

    @property
    def _counts(self) -> list[int]:
        return [span.stop - span.start for span in self._spans.values()]

    @cached_property
    def _size(self) -> float:
        return float(sepbench.length(self.sites, 2).max())

    @cached_property
    def _spans(self) -> dict[int, slice]:
        labels, counts = self.labels.unique_consecutive(return_counts=True)
        ends = zip(labels.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
        return {label: slice(end - count, end) for label, count, end in ends}


def _log_sum(exponents: Tensor) -> Tensor:
    """logsumexp along rows."""
    top = exponents.detach().amax(1, keepdim=True)
    return (exponents - top).clamp_(min=FLOOR).exp_().sum(1).log() + top[:, 0]


def _last_safe(share: Tensor, growth: Tensor) -> Tensor:
    """For each row, a radius r, nearly the largest, with h(r) = log Σ exp(share + r·growth) ≤ 0; or 0 if h(0) > 0.

    h is convex, so Newton's method approaches its root from above, and a chord from (0, h(0)) crosses zero below it.
    """
    at_zero = _log_sum(share)
    root = (-share / growth).amin(1).clamp(min=0)
    for _ in range(NEWTON_STEPS):
        grown = torch.addcmul(share, root[:, None], growth)
        terms = grown.clamp_(min=FLOOR).exp_()
        total = terms.sum(1)
        root = (root - total.log() * total / (terms * growth).sum(1)).clamp(min=0)
    excess = _log_sum(torch.addcmul(share, root[:, None], growth)).clamp(min=0)
    return torch.where(at_zero < 0, root * at_zero / (at_zero - excess), 0.0).nan_to_num(posinf=0.0)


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
    if sigma == "auto":
        smoothed = _tuned(smoothed, Objective.of(setting, "sigma"), setting.threat.norm)
    else:
        smoothed = replace(smoothed, sigma=sigma)
    first, second = smoothed.logits(sites[:POINTS]).topk(2).values.T
    return replace(smoothed, temperature=max(1.0, float((first - second).median()) / 4))


def _tuned(smoothed: Kernel, objective: Objective, norm: float) -> Kernel:
    """The best σ among the data's total variance and its divisions by powers of 4. Ties go to the smoother."""
    variance = float(smoothed.sites.square().sum(1).mean()) or 1.0
    sigmas = [float(f"{variance / 4**k:.3g}") for k in range(7)]

    def score(trial: Kernel) -> float:
        x, y = objective.points.x, objective.points.y
        return objective(trial(x) == y, trial.radius(x, y, norm))

    return min((replace(smoothed, sigma=sigma, tuned={"sigma": sigma}) for sigma in sigmas), key=score)
