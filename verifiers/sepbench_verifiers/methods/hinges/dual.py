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

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.operators.hinges import chord


@dataclass(frozen=True)
class Domains:
    """Parts of cases, one in each column of every tensor, with the multipliers that were last found for them."""

    goal: Tensor
    node: Tensor
    """Its place in the proof's trees."""
    side: Tensor
    """(neurons, k) int8: 1 or −1 where z is taken to be positive or negative."""
    rows: Tensor
    """(rows, k): the multipliers of the goal's rows."""
    multiplier: Tensor
    """(neurons, k): α, or −β where the sign of z is known. So an α is never taken for a β when a range narrows."""
    share: Tensor
    aim: Tensor
    """(variables, k). Where there are no cuts, this and `share` have no rows."""

    @classmethod
    def whole(cls, program: Program, goals: Goals, cuts: bool) -> "Domains":
        low, high = (columns(end, goals.case) for end in program.ends)
        free = ((low < 0) & (high > 0)).float()
        goal, side = torch.arange(len(goals), device=free.device), torch.zeros_like(free, dtype=torch.int8)
        rows = torch.full_like(goals.constant, 1 / len(goals.constant), dtype=torch.float32)
        aim = free.new_zeros(goals.weight.shape[1] * cuts, len(goals))
        return cls(goal, goal, side, rows, free * (high > -low), free[: len(free) * cuts] / 2, aim)

    @classmethod
    def joined(cls, parts: list["Domains"]) -> "Domains":
        if len(parts) == 1:
            return parts[0]
        return cls(*(torch.cat([getattr(part, each.name) for part in parts], -1) for each in fields(cls)))

    def __len__(self) -> int:
        return len(self.goal)

    def __getitem__(self, chosen: Tensor) -> "Domains":
        return Domains(*(columns(getattr(self, each.name), chosen) for each in fields(self)))

    @property
    def has_cuts(self) -> bool:
        return len(self.share) > 0

    def halves(self, chosen: Tensor, neuron: Tensor, positive: Tensor) -> "Domains":
        """The negative halves of the `chosen` domains, then the positive ones.

        Where the `neuron`'s coefficient is `positive`, each half starts with the β that keeps its parent's bound.
        """
        halves, at = self[chosen.repeat(2)], (neuron.repeat(2), torch.arange(2 * len(chosen)).to(chosen))
        slope = self.multiplier[neuron, chosen]
        halves.side[at] = torch.tensor([-1, 1]).to(halves.side).repeat_interleave(len(chosen))
        halves.multiplier[at] = -torch.cat([positive * slope, positive * (1 - slope)])
        return halves


def columns(values: Tensor, chosen: Tensor) -> Tensor:
    return values.gather(-1, chosen.expand(*values.shape[:-1], -1))


def dot(first: Tensor, second: Tensor) -> Tensor:
    """(m, k) by (m, k) or (m, 1), to (k,)."""
    return second[:, 0] @ first if second.shape[1] == 1 else (first * second).sum(0)


class Dual:
    """The bound on some domains, in one precision. `backward` comes first, and the other methods read its results."""

    def __init__(self, program: Program, goals: Goals, domains: Domains, dtype: torch.dtype) -> None:
        alike = bool((domains.goal == domains.goal[0]).all())
        goal = domains.goal[:1] if alike else domains.goal
        case = goals.case[goal]
        self.case = case = case[:1] if (case == case[0]).all() else case

        def own(values: Tensor) -> Tensor:
            return columns(values.to(dtype), case)

        self.program, self.cuts, self.moves = program, domains.has_cuts, program.moves[dtype]
        self.weight, self.constant = (columns(each, goal).to(dtype) for each in (goals.weight, goals.constant))
        self.bias, self.error = program.bias.to(dtype), program.error.to(dtype)
        self.offset = own(self.moves.centre)

        self.low, self.high = low, high = own(program.ends[0]), own(program.ends[1])
        unstable = -(low.sign() * high.sign()).clamp(max=0)
        self.split = domains.side.to(dtype).mul_(unstable)
        self.free = unstable - self.split.abs()
        self.side = self.split + (1 - unstable) * (2 * high.sign().clamp(min=0) - 1)
        self.on = self.side.clamp(min=0)
        self.edge = low.clamp(min=0) - high.clamp(max=0)
        slope, lift = chord(low, high)
        self.slope, self.lift = torch.addcmul(self.on, slope, self.free), lift * self.free

        self.rows, self.multiplier, self.share, self.aim = (
            each.to(dtype, copy=True) for each in (domains.rows, domains.multiplier, domains.share, domains.aim)
        )
        self.ceiling = (1 - self.free).mul_(1e30).add_(self.free)
        self.multiplier.mul_(2 * self.free - 1).clamp_(min=0).clamp_(max=self.ceiling)
        if self.cuts:
            self.share.clamp_(min=0).clamp_(max=self.free)
            self.middle, self.half = map(own, program.box)
            self.centre, spread = map(own, program.span)
            self.spread = spread * (1 + 1e-6) + 1e-20
            self.balance = ((self.centre + self.spread) / 2).clamp(min=0).minimum(self.spread)
            self.peak = self.balance.maximum(self.centre + self.spread - self.balance)
            self.take_aim()

    def take_aim(self) -> None:
        """Work out each cut for the present `aim`, as the change that it makes to the chord."""
        aimed = self.aim.clamp_(-1, 1) * self.half
        self.shift = shift = torch.cat([layer.weight @ aimed[layer.inputs] for layer in self.program.layers])
        lower, upper = self.balance / (self.spread - shift), (self.spread - self.balance) / (self.spread + shift)
        self.kappa, self.limit = lower.minimum(upper), upper.sub_(lower).sign_()
        theta = torch.addcmul(self.balance, shift, self.kappa).div_(self.spread)
        self.cut_lift = torch.addcmul(self.peak, theta, self.centre, value=-1).sub_(self.lift)
        self.cut_slope = theta.sub_(self.slope)

    def backward(self) -> None:
        """Replace each neuron by a line or a cut, from the last to the first."""
        self.below = torch.addcmul(self.on, self.multiplier, self.free)
        self.above = torch.addcmul(self.slope, self.share, self.cut_slope) if self.cuts else self.slope
        total = self.total = self.weight[0] * self.rows[0]
        for weight, row in zip(self.weight[1:], self.rows[1:], strict=True):
            total.addcmul_(weight, row)
        self.negative, self.dual = torch.empty_like(self.below), (self.multiplier * self.side).neg_()
        if self.cuts:
            self.pressure, self.tilt = torch.zeros_like(total), (self.share * self.kappa).neg_()
        for layer in reversed(self.program.layers):
            own, coefficient = layer.neurons, total[layer.outputs]
            if self.cuts:
                coefficient.addcmul_(self.pressure[layer.outputs], self.aim[layer.outputs])
            negative = torch.clamp(coefficient, max=0, out=self.negative[own])
            dual = self.dual[own].addcmul_(negative, self.above[own])
            dual.addcmul_(coefficient.sub_(negative), self.below[own])
            layer.weight.transposed.add_product(dual, total[layer.inputs])
            if self.cuts:
                layer.weight.transposed.magnitude.add_product(
                    self.tilt[own].mul_(negative), self.pressure[layer.inputs]
                )
        inputs = slice(self.program.dimension)
        if self.cuts:
            total[inputs].addcmul_(self.pressure[inputs], self.aim[inputs])
        self.normal, self.positive = total[inputs], total[inputs.stop :]

    def _lowest(self) -> tuple[Tensor, Tensor]:
        least, step = self.moves.lowest(self.normal[..., None], None, self.case)
        return least[:, 0], step[..., 0]

    def bound(self) -> Tensor:
        least = self._lowest()[0] + dot(self.normal, self.offset) + (self.rows * self.constant).sum(0)
        lift = torch.addcmul(self.lift, self.share, self.cut_lift) if self.cuts else self.lift
        least += dot(self.negative, lift) + dot(self.multiplier, self.edge)
        least += dot(self.dual, self.bias) - dot(self.dual.abs(), self.error)
        return least - dot(self.pressure * self.aim, self.middle) if self.cuts else least

    def forward(self) -> tuple[Tensor, Tensor]:
        """Follow the minimiser through the lines and cuts. Gives the gradients for `multiplier` and `share`."""
        values = self.values = torch.empty_like(self.total)
        step = self.moves.minimiser(self.normal[..., None], self.case)[..., 0]
        torch.add(step, self.offset, out=values[: self.program.dimension])
        z = self.z = torch.empty_like(self.dual)
        gain, uses_upper = torch.empty_like(self.share), self.negative.sign().neg_()
        self.moved, aimed, done, leans = torch.empty_like(self.aim), torch.empty_like(self.aim), 0, []
        for layer in self.program.layers:
            own = layer.neurons
            here = torch.add(layer.weight @ values[layer.inputs], self.bias[own], out=z[own])
            upper = torch.addcmul(self.lift[own], self.slope[own], here)
            if self.cuts:
                new, done = slice(done, layer.inputs.stop), layer.inputs.stop
                torch.mul(torch.sub(values[new], self.middle[new], out=self.moved[new]), self.aim[new], out=aimed[new])
                gained = torch.addcmul(self.cut_lift[own], self.cut_slope[own], here, out=gain[own])
                leans.append(layer.weight.magnitude @ aimed[layer.inputs])
                gained.addcmul_(self.kappa[own], leans[-1], value=-1)
                upper.addcmul_(self.share[own], gained)
            torch.lerp(self.below[own] * here, upper, uses_upper[own], out=values[layer.outputs])
        if self.cuts:
            self.moved[done:], self.lean = 0, torch.cat(leans)
            gain.mul_(self.negative)
        return torch.addcmul(self.edge, (self.positive * self.free).sub_(self.side), z), gain

    def aim_gradient(self) -> Tensor:
        """After `forward`, in units in which a variable at a corner of its box pulls with 1.

        A change of the aim tilts each cut toward the variable's value, and also moves the cut's θ and κ.
        """
        away = (self.z - self.centre).div_(self.spread)
        # κ is the less of two quotients, and this is its relative change with the shift.
        turning = self.limit / torch.addcmul(self.spread, self.limit, self.shift, value=-1)
        through = torch.addcmul(self.lean, self.shift, away, value=-1).mul_(turning).sub_(away).mul_(self.tilt)
        total = torch.zeros_like(self.aim)
        for layer in self.program.layers:
            layer.weight.transposed.add_product(through[layer.neurons], total[layer.inputs])
        return total.div_(self.pressure + 1e-20).clamp_(-2, 2).addcdiv_(self.moved, self.half + 1e-20)

    def excesses(self, values: Tensor) -> Tensor:
        """(rows, k): each row of the goal, at the variables `values`."""
        return torch.stack([dot(values, weight) for weight in self.weight]) + self.constant

    def losses(self, neuron: Tensor, domain: Tensor) -> Tensor:
        """How much lower a `domain`'s bound is without the split of a `neuron`, if the multiplier ν of its z stays.

        The neuron then adds the least of c·relu(z) − ν·z over its whole range, where it added 0.
        """
        parts = (self.dual, self.positive, self.negative, self.low, self.high, self.split)
        dual, positive, negative, low, high, split = (each.expand_as(self.dual)[neuron, domain] for each in parts)
        return (dual * low).maximum((dual - positive - negative) * high).clamp_(min=0) * split.abs()

    def kept(self, domains: Domains) -> Domains:
        """`domains` with the present multipliers."""
        multiplier = self.multiplier * (2 * self.free - 1)
        return replace(domains, rows=self.rows, multiplier=multiplier, share=self.share, aim=self.aim)
