"""Lower bounds on a program's goals, as a function of multipliers that are improved by gradient ascent.

Any multipliers give a valid bound. They are searched for in float32, and a bound counts only once it has been
worked out again in float64. A neuron h = relu(z) with z in [l, u] has

- a slope α in [0, 1] for its lower line h ≥ αz (Xu et al. 2021), or once its sign is known, a multiplier β ≥ 0 for
  that constraint (Wang et al. 2021);
- a share μ in [0, 1] with which its upper line, the chord, is mixed with a cut.

The cuts come from the convex hull of a ReLU over the box of its inputs (Anderson et al. 2020). Let z = m + Σ wᵢdᵢ with
|dᵢ| ≤ rᵢ, and M = Σ |wᵢ|rᵢ. For any θᵢ in [0, 1], with B = Σ θᵢ|wᵢ|rᵢ,

    h ≤ Σ θᵢwᵢdᵢ + max(B, m + M − B),

as is seen by taking h = 0 and h = z in turn. A θ for every weight would cost far more than a matrix product, so all
neurons share one `aim` q in [−1, 1] for each variable, and θᵢ = θ − κ·sign(wᵢ)·qᵢ. θ makes the two sides of the max
equal, and κ is as large as [0, 1] allows. If q is a corner of the box, the cut is exact there, where the chord can be
at its worst; and a linear bound is least at a corner.
"""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sepbench_defenses.verifiers.linear.lines import chord
from sepbench_defenses.verifiers.linear.propagation import dot, pick
from sepbench_defenses.verifiers.linear.regions import lowest
from sepbench_defenses.verifiers.search.program import Goals, Program


@dataclass(frozen=True)
class Domains:
    """Parts of regions, one in each column of every tensor, with the multipliers that were last found for them."""

    goal: Tensor
    side: Tensor
    """(neurons, k) int8: 1 or −1 where z is taken to be positive or negative."""
    multiplier: Tensor
    """(neurons, k): α, or β where the sign of z is known."""
    share: Tensor
    aim: Tensor
    """(variables, k). Where there are no cuts, this and `share` have no rows."""

    @classmethod
    def whole(cls, program: Program, goals: Goals, cuts: bool) -> "Domains":
        low, high = (end[:, goals.owner] for end in (program.low, program.high))
        free = ((low < 0) & (high > 0)).float()
        aim = free.new_zeros(len(goals.weight) * cuts, len(goals))
        goal = torch.arange(len(goals), device=free.device)
        return cls(
            goal, torch.zeros_like(free, dtype=torch.int8), free * (high > -low), free[: len(free) * cuts] / 2, aim
        )

    @classmethod
    def joined(cls, parts: list["Domains"]) -> "Domains":
        return cls(*(torch.cat([getattr(part, each.name) for part in parts], -1) for each in fields(cls)))

    def __len__(self) -> int:
        return len(self.goal)

    def __getitem__(self, chosen: Tensor) -> "Domains":
        return Domains(*(columns(getattr(self, each.name), chosen) for each in fields(self)))

    @property
    def has_cuts(self) -> bool:
        return len(self.share) > 0


def columns(values: Tensor, chosen: Tensor) -> Tensor:
    return values.gather(-1, chosen.expand(*values.shape[:-1], -1))


class Dual:
    """The bound on some domains, in one precision. `backward` comes first, and the other methods read its results."""

    def __init__(self, program: Program, goals: Goals, domains: Domains, dtype: torch.dtype) -> None:
        owner = goals.owner[domains.goal]

        def own(values: Tensor) -> Tensor:
            return pick(values.to(dtype), None, owner)

        self.program, self.cuts = program, domains.has_cuts
        self.weight = columns(goals.weight, domains.goal).to(dtype)
        self.constant = goals.constant[domains.goal].to(dtype)
        self.bias, self.error = program.bias.to(dtype), program.error.to(dtype)
        regions = program.regions
        self.offset, self.least, self.most = (
            own(each.T) for each in (regions.x - program.origin, regions.low, regions.high)
        )
        self.middle, self.half = map(own, program.box)

        low, high, split = own(program.low), own(program.high), domains.side.to(dtype)
        unstable = ((low < 0) & (high > 0)).to(dtype)
        self.free = unstable * (1 - split.abs())
        self.side = torch.addcmul((1 - unstable) * (2 * (high > 0) - 1), split, unstable)
        self.on = self.side.clamp(min=0)
        self.edge = (low.clamp(min=0) - high.clamp(max=0)).expand_as(self.free)
        slope, lift = chord(low, high)
        self.slope, self.lift = torch.addcmul(self.on, slope, self.free), lift * self.free

        self.multiplier, self.share, self.aim = (
            each.to(dtype, copy=True) for each in (domains.multiplier, domains.share, domains.aim)
        )
        self.ceiling = self.free + (1 - self.free) * 1e30
        self.multiplier.clamp_(min=0).clamp_(max=self.ceiling)
        if self.cuts:
            self.share.clamp_(min=0).clamp_(max=self.free)
            self.centre, spread = map(own, program.span)
            self.spread = spread * (1 + 1e-6) + 1e-20
            self.balance = ((self.centre + self.spread) / 2).clamp(min=0).minimum(self.spread)
            self.peak = self.balance.maximum(self.centre + self.spread - self.balance)
            self.take_aim()

    def take_aim(self) -> None:
        """Work out each cut for the present `aim`, as the change that it makes to the chord."""
        aimed = self.aim.clamp_(-1, 1) * self.half
        shift = torch.cat([layer.weight @ aimed[layer.inputs] for layer in self.program.layers])
        self.kappa = (self.balance / (self.spread - shift)).minimum(
            (self.spread - self.balance) / (self.spread + shift)
        )
        theta = shift.mul_(self.kappa).add_(self.balance).div_(self.spread)
        self.cut_lift = torch.addcmul(self.peak, theta, self.centre, value=-1).sub_(self.lift)
        self.cut_slope = theta.sub_(self.slope)

    def backward(self) -> None:
        """Replace each neuron by a line or a cut, from the last to the first, and minimise over the input."""
        self.below = torch.addcmul(self.on, self.multiplier, self.free)
        self.above = torch.addcmul(self.slope, self.share, self.cut_slope) if self.cuts else self.slope
        total = self.total = self.weight.clone()
        self.negative, self.dual = torch.empty_like(self.below), self.multiplier * self.side
        self.dual.neg_()
        if self.cuts:
            self.pressure, tilt = torch.zeros_like(total), (self.share * self.kappa).neg_()
        for layer in reversed(self.program.layers):
            own, coefficient = layer.neurons, total[layer.outputs]
            if self.cuts:
                coefficient.addcmul_(self.pressure[layer.outputs], self.aim[layer.outputs])
            negative = torch.clamp(coefficient, max=0, out=self.negative[own])
            dual = (
                self.dual[own].addcmul_(negative, self.above[own]).addcmul_(coefficient.sub_(negative), self.below[own])
            )
            layer.weight.transposed.add_product(dual, total[layer.inputs])
            if self.cuts:
                layer.weight.transposed.magnitude.add_product(tilt[own].mul_(negative), self.pressure[layer.inputs])
        inputs = slice(self.program.dimension)
        if self.cuts:
            total[inputs].addcmul_(self.pressure[inputs], self.aim[inputs])
        self.normal, self.positive = total[inputs], total[inputs.stop :]

    def bound(self) -> Tensor:
        regions = self.program.regions
        least = lowest(self.normal, self.least, self.most, regions.eps, regions.norm)[0] + dot(self.normal, self.offset)
        lift = torch.addcmul(self.lift, self.share, self.cut_lift) if self.cuts else self.lift
        least += torch.addcmul(self.negative * lift, self.multiplier, self.edge).sum(0)
        least += self.constant + dot(self.dual, self.bias) - dot(self.dual.abs(), self.error)
        return least - dot(self.pressure * self.aim, self.middle) if self.cuts else least

    def forward(self) -> tuple[Tensor, Tensor]:
        """Follow the minimiser through the lines and cuts. Gives the gradients for `multiplier` and `share`."""
        regions, inputs = self.program.regions, slice(self.program.dimension)
        values = self.values = torch.empty_like(self.total)
        if regions.norm == math.inf:
            torch.addcmul(self.middle[inputs], self.normal.sign(), self.half[inputs], value=-1, out=values[inputs])
        else:
            torch.add(
                lowest(self.normal, self.least, self.most, regions.eps, regions.norm)[1],
                self.offset,
                out=values[inputs],
            )
        z = self.z = torch.empty_like(self.dual)
        gain, uses_upper = torch.empty_like(self.share), self.negative.sign().neg_()
        self.moved, aimed, done = torch.empty_like(self.aim), torch.empty_like(self.aim), 0
        for layer in self.program.layers:
            own = layer.neurons
            torch.add(layer.weight @ values[layer.inputs], self.bias[own], out=z[own])
            upper = torch.addcmul(self.lift[own], self.slope[own], z[own])
            if self.cuts:
                new, done = slice(done, layer.inputs.stop), layer.inputs.stop
                torch.mul(torch.sub(values[new], self.middle[new], out=self.moved[new]), self.aim[new], out=aimed[new])
                torch.addcmul(self.cut_lift[own], self.cut_slope[own], z[own], out=gain[own])
                gain[own].addcmul_(self.kappa[own], layer.weight.magnitude @ aimed[layer.inputs], value=-1)
                upper.addcmul_(self.share[own], gain[own])
            torch.lerp(self.below[own] * z[own], upper, uses_upper[own], out=values[layer.outputs])
        if self.cuts:
            self.moved[done:] = 0
            gain.mul_(self.negative)
        return torch.addcmul(self.edge, (self.positive * self.free).sub_(self.side), z), gain

    def kept(self, domains: Domains) -> Domains:
        """`domains` with the present multipliers."""
        return replace(domains, multiplier=self.multiplier, share=self.share, aim=self.aim)
