"""Asks a defense for its certificate, and decides which points that proves at each ε."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sepbench.contracts.errors import PluginError
from sepbench.contracts.geometry import Threat, slack, widened
from sepbench.contracts.protocols import Certificate, Certifier, Classifier
from sepbench.contracts.task import Split


@dataclass(frozen=True)
class Proof:
    """`radius` is (n,), and `certified` (len(eps), n). Misclassified points have neither."""

    radius: Tensor
    certified: Tensor
    alpha: float


def prove(classifier: Classifier, points: Split, correct: Tensor, threat: Threat) -> Proof | None:
    """The defense's certificate for the `correct` points, or None if it has none in this norm."""
    if not isinstance(classifier, Certifier):
        return None
    # Even with nothing to certify, one point shows whether there is a method.
    rows = correct.nonzero()[:, 0] if correct.any() else correct.new_zeros(1, dtype=torch.int64)
    certificate = classifier.certify(points.x[rows], points.y[rows], widened(threat))
    if certificate is None:
        return None
    if not isinstance(certificate, Certificate) or not 0 <= certificate.alpha < 1:
        raise PluginError("certify must return None or a sepbench.Certificate, with alpha in [0, 1).")
    given = torch.as_tensor(certificate.radius).detach().to(points.x.device, torch.float64)
    if given.shape != rows.shape or given.isnan().any():
        raise PluginError(f"certify must return {len(rows)} radii without NaN, got shape {tuple(given.shape)}.")
    radius = given.new_zeros(len(points)).index_copy(0, rows, given.clamp(min=0)).where(correct, 0.0)
    certified = [
        correct if eps == 0 and certificate.alpha == 0 else radius > eps + slack(points.x, eps, threat.norm)
        for eps in threat.eps
    ]
    return Proof(radius, torch.stack(certified), certificate.alpha)
