"""The weighted vote, and a plain bound on its radius.

g(x) = argmax_c Σ exp(−‖x − z‖²/σ) over the unlabeled z with f(z) = c.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

import sepbench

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

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """Decided in float32 where rounding cannot matter, and otherwise in float64."""
        centred = x.double() - self.origin
        weights = self._weights(centred.float())
        (first, second), labels = weights.topk(2).values.log().T, weights.argmax(1)
        close = ~(first - second > 2 * self.rounding(centred, torch.float32))
        if close.any():
            labels[close] = self._weights(centred[close]).argmax(1)
        return labels

    def logits(self, x: Tensor) -> Tensor:
        """The logarithms of the classes' weights, divided by a constant so that their softmax does not saturate."""
        parts = []
        for part in (x.double() - self.origin).float().split(self._rows_at_once):
            by_class = self.exponents(part).split(self._counts, 1)
            parts.append(torch.stack([_log_sum(exponents) for exponents in by_class], 1) / self.temperature)
        scores = torch.cat(parts)
        unvoted = scores.amin(1, keepdim=True).expand(-1, self.classes) - 100
        return unvoted.index_copy(1, self.labels.unique_consecutive(), scores)

    def radius(self, x: Tensor, y: Tensor, norm: float) -> Tensor:
        """(n,) the least of `radii`."""
        return self.radii(x, y, norm).amin(1)

    def radii(self, x: Tensor, y: Tensor, norm: float) -> Tensor:
        """(n, classes with votes): how far each class is sure to lose to y. This bound is this project's own.

        A step δ multiplies the weight w of a site z by exp(2δ·z/σ), up to a common factor. By Jensen's inequality the
        weight W of class y grows by at least exp(2δ·μ/σ), where μ is its weighted mean. So y wins while
        Σ w·exp(2‖δ‖p‖z − μ‖q/σ) < W over the sites of each other class.
        """
        radii = self.sites.new_zeros(len(y), len(self.spans))
        for label, own in self.spans.items():
            for rows in filter(len, (y == label).nonzero()[:, 0].split(self._rows_at_once)):
                centred = x[rows].double() - self.origin
                exponents = self.exponents(centred)
                mean = exponents[:, own].softmax(1) @ self.sites[own]
                weight = exponents[:, own].logsumexp(1) - 4 * self.rounding(centred, torch.float64)
                roots = [
                    torch.full_like(weight, math.inf)
                    if other == label
                    else _last_safe(
                        exponents[:, span] - weight[:, None], 2 * self.apart(mean, self.sites[span], norm) / self.sigma
                    )
                    for other, span in self.spans.items()
                ]
                radii[rows] = torch.stack(roots, 1)
        return radii

    def apart(self, means: Tensor, sites: Tensor, norm: float) -> Tensor:
        """(n, m) upper bounds on δ·(site − mean) for a step of length 1, which leaves fixed features alone."""
        # The matrix product behind ℓ2 distances is good to about √(rounding) of the sites' size.
        return torch.cdist(self.movable(means), self.movable(sites), p=sepbench.dual_norm(norm)) + 1e-6 * self._size

    def movable(self, vectors: Tensor) -> Tensor:
        """`vectors` (..., d) with 0 for each fixed feature."""
        if self.box is None or not self.box.fixed:
            return vectors
        return vectors.index_fill(-1, torch.tensor(self.box.fixed, device=vectors.device), 0)

    def _weights(self, centred: Tensor) -> Tensor:
        """(n, classes) weights in units of the heaviest site's, in the precision of `centred`."""
        weights = centred.new_zeros(len(centred), self.classes)
        for part, out in zip(centred.split(self._rows_at_once), weights.split(self._rows_at_once), strict=True):
            exponents = self.exponents(part)
            terms = exponents.sub_(exponents.amax(1, keepdim=True)).clamp_(min=FLOOR).exp_()
            for label, span in self.spans.items():
                out[:, label] = terms[:, span].sum(1)
        return weights

    def exponents(self, centred: Tensor) -> Tensor:
        """(n, m): (‖x‖² − ‖x − z‖²)/σ."""
        offset, matrix = self._affine[centred.dtype]
        return torch.addmm(offset, centred, matrix)

    def rounding(self, centred: Tensor, dtype: torch.dtype) -> Tensor:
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
        return [span.stop - span.start for span in self.spans.values()]

    @cached_property
    def _size(self) -> float:
        return float(sepbench.length(self.sites, 2).max())

    @cached_property
    def spans(self) -> dict[int, slice]:
        labels, counts = self.labels.unique_consecutive(return_counts=True)
        ends = zip(labels.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True)
        return {label: slice(end - count, end) for label, count, end in ends}


def _log_sum(exponents: Tensor) -> Tensor:
    """logsumexp along rows. `threshold` is a clamp whose gradient takes far less time."""
    top = exponents.amax(1, keepdim=True)
    return torch.threshold(exponents - top, FLOOR, FLOOR).exp_().sum(1).log() + top[:, 0]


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
