"""An example defense with two optional protocols: a certificate, and white-box candidates."""

from dataclasses import dataclass

import torch
from torch import Tensor

import sepbench


@dataclass(frozen=True)
class NearestPrototype:
    """Answers with the label of the nearest of `centres` (m, d), which are float64."""

    centres: Tensor
    labels: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.labels[torch.cdist(x.double(), self.centres).argmin(1)]

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        """The label stays `y` until x crosses a bisector between its own centre and a centre of another label."""
        radius, _ = self._nearest_bisector(x, y, threat.norm)
        # The margin covers rounding in the distances.
        return sepbench.Certificate((radius * (1 - 1e-9) - 1e-9).clamp(min=0).where(self(x) == y, 0.0))

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        """A point just past that bisector, in ℓ2."""
        radius, normal = self._nearest_bisector(x, y, 2)
        return (x + 1.001 * (radius / sepbench.length(normal, 2))[:, None] * normal).float()

    def _nearest_bisector(self, x: Tensor, y: Tensor, norm: float) -> tuple[Tensor, Tensor]:
        """Its ℓp distance (n,) from each row, and its normal (n, d)."""
        squared = torch.cdist(x.double(), self.centres).square()
        least, own = squared.min(1)
        # A hyperplane with normal w is |w·x + b| / ‖w‖q away in ℓp, where 1/p + 1/q = 1.
        widths = torch.cdist(self.centres, self.centres, p=sepbench.dual_norm(norm))[own]
        distances = (squared - least[:, None]) / (2 * widths.clamp(min=1e-300))
        radius, rival = distances.masked_fill(self.labels == y[:, None], torch.inf).min(1)
        return radius, self.centres[rival] - self.centres[own]


@sepbench.defense("prototypes")
def prototypes(setting: sepbench.Setting, *, count: sepbench.Count = 32) -> NearestPrototype:
    """The base model's label for the nearest of a few k-means centres of the unlabeled data."""
    data = setting.unlabeled.double()
    centres = data[torch.randperm(len(data), generator=setting.generator)[:count].to(setting.device)]
    for _ in range(10):
        nearest = torch.cdist(data, centres).argmin(1)
        members = torch.nn.functional.one_hot(nearest, len(centres)).double()
        # Each centre counts itself as a member, so that one without data stays where it is.
        centres = (members.T @ data + centres) / (members.sum(0)[:, None] + 1)
    return NearestPrototype(centres, setting.base(centres.float()))
