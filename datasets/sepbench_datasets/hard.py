"""The distribution of Appendix A, on which smoothing weighted by the data multiplies the risk, and Remark 2's."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal, TypeAlias

import torch
from pydantic import Field
from torch import Tensor

import sepbench
from sepbench import Count, Natural, Split, Task
from sepbench_datasets.spherical_code import SphericalCode
from sepbench_datasets.synthetic import Dimension, Gap, Sizes, coin_flips, directions, draw_task, stream

RADIUS = 0.01
"""Of every ball of the support, at unit scale."""
FAR = 4.0
"""Class −1 is one ball, this far from the origin along the first axis."""
RATIO = 4.0
"""Between the scales of one copy and the next."""
OFFSET = 10.0
"""Copies after the first have their origin this many times their scale along the second axis."""

OffSupport: TypeAlias = Literal["nearest", "negative"]


@sepbench.dataset("hard")
def hard(
    generator: torch.Generator,
    *,
    d: Dimension = 300,
    off_support: OffSupport = "nearest",
    n: Count = 2000,
    train: Count = 2000,
    unlabeled: Count = 20_000,
    seed: Natural = 0,
) -> Task:
    """Appendix A's distribution, where kernel smoothing turns a tiny risk into one half.

    Class +1 is small balls around the origin and around e^(0.118d) unit vectors. The task's own model errs on the
    origin's ball alone, so R(f) = ½ / (1 + e^(0.01d)).
    """
    return _task(1, off_support, Sizes(d, n, train, unlabeled), stream(generator, seed))


@sepbench.dataset("hard-multiscale")
def hard_multiscale(
    generator: torch.Generator,
    *,
    d: Dimension = 300,
    scales: Annotated[int, Field(ge=1, le=8)] = 4,
    off_support: OffSupport = "nearest",
    n: Count = 2000,
    train: Count = 2000,
    unlabeled: Count = 20_000,
    seed: Natural = 0,
) -> Task:
    """Remark 2: copies of the hard distribution at scales 1, 4, 16 and so on, far apart and of equal mass."""
    return _task(scales, off_support, Sizes(d, n, train, unlabeled), stream(generator, seed))


@dataclass(frozen=True)
class OwnModel:
    """Answers −1 (label 0) on each origin's ball, and correctly on the rest of the support.

    Off the support it answers the `nearest` class, with the unit sphere standing for the vectors N, which cannot
    be listed; or `negative`, −1 everywhere outside the shell that holds their balls.
    """

    copies: int
    off_support: OffSupport
    axes: ClassVar[int] = 2
    """It sees the features after these only by their ℓ2 length, so a proof may give that in their place."""
    errs: bool = True
    """False for its `core`, to which the origins' balls are as their surroundings."""

    def __call__(self, x: Tensor) -> Tensor:
        return (self._margin(x) >= 0).long()

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate:
        radius = (2 * y - 1) * self._margin(x)
        if self.off_support == "nearest" and not self.errs:
            # Class −1 is then a hyperboloid's inside for each copy. The first one's tip is the nearest along the axis.
            radius = radius.maximum((FAR + 1) / 2 - x[:, 0].double()).where(y == 1, radius)
        radius = radius - 1e-12 * (sepbench.length(x.double(), 2) + RATIO**self.copies)
        return sepbench.Certificate(radius.clamp(min=0) / sepbench.norm_ratio(threat.norm, 2, x.shape[1]))

    def core(self, sigma: Tensor, size: Tensor) -> tuple[sepbench.Classifier, float]:
        """The model without its errors, and the most mass that their balls have under noise `sigma` (d,).

        A ball holds most when the noise is centred on it. Its radius is widened for the rounding of inputs.
        """
        noisy = sigma[sigma > 0]
        if self.off_support == "negative" or not len(noisy):
            return self, 1.0
        radii = 1.01 * RADIUS * _placement(torch.arange(self.copies, device=sigma.device))[0]
        masses = torch.special.gammainc(radii.new_tensor(len(noisy) / 2), (radii / noisy.min()).square() / 2)
        return replace(self, errs=False), float(masses.sum())

    def _margin(self, x: Tensor) -> Tensor:
        """Negative where it answers −1. It is made of distances, and changes by no more than x moves in ℓ2."""
        scale, offset = _placement(torch.arange(self.copies, device=x.device))
        first, second = x[:, :1].double(), x[:, 1:2].double()
        rest = torch.linalg.vector_norm(x[:, 2:], dim=1, keepdim=True, dtype=torch.float64).square()
        across = rest + (second - offset).square()
        to_origin = (across + first.square()).sqrt()
        to_shell = (to_origin - scale).abs()
        radius = RADIUS * scale
        if self.off_support == "negative":
            return (radius - to_shell).amax(1)  # type: ignore[no-any-return]
        to_negative = ((across + (first - FAR * scale).square()).sqrt() - radius).amin(1)
        to_positive = (torch.minimum(to_origin, to_shell) - radius).amin(1)
        margin = (to_negative - to_positive) / 2
        return margin.minimum((to_origin - radius).amin(1)) if self.errs else margin  # type: ignore[no-any-return]


def _placement(copy: Tensor) -> tuple[Tensor, Tensor]:
    """The scale of each copy, and the second coordinate of its origin."""
    scale = RATIO ** copy.double()
    return scale, OFFSET * scale * (copy > 0)


def _task(copies: int, off_support: OffSupport, sizes: Sizes, seed: int) -> Task:
    d = sizes.d
    code = SphericalCode(d, sepbench.seed_of(seed, "code"))
    origin_share = 1 / (1 + math.exp(0.01 * d))

    def sample(count: int, draws: torch.Generator) -> Split:
        y = coin_flips(count, draws)
        on_shell = (y == 1) & (torch.rand(count, generator=draws, dtype=torch.float64) >= origin_share)
        # A hair inside the ball, so that rounding to float32 cannot move a point off the support.
        radius = 0.999 * RADIUS * torch.rand(count, 1, generator=draws) ** (1 / d)
        x = directions(count, d, draws).mul_(radius)
        x[on_shell] += code.sample(int(on_shell.sum()), draws)
        x[y == 0, 0] += FAR
        scale, offset = _placement(torch.randint(copies, (count,), generator=draws))
        x *= scale.float()[:, None]
        x[:, 1] += offset.float()
        return Split(x, y)

    return draw_task(
        sample,
        sizes,
        seed,
        class_names=("-1", "+1"),
        model="own",
        own_model=OwnModel(copies, off_support),
        closed_form=Gap(FAR - 1 - 2 * RADIUS, (FAR + 1) * RATIO ** (copies - 1), d),
        facts={"base_risk": origin_share / 2, "smallest_distance": code.smallest_distance()},
    )
