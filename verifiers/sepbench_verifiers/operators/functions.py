"""The functions of one variable. Each is a formula and a few facts; `curves.py` derives its bounds from those."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.operators.base import Range


@dataclass(frozen=True, eq=False)
class Function:
    """A `formula` in torch, which is smooth, and convex or concave, between each two of its `bends`.

    Attributes:
        bends: the inflections, kinks, jumps and poles, in ascending order. With a `period`, those in one period.
        lipschitz: the steepest slope, if there is one.
        domain: which ranges lie in the domain, if not all do.
        jumps: whether it jumps at its bends.
        period, rise: f(z + period) = f(z) + rise.
        ulps, floor, growth, error: a library's value is off by at most
            `ulps`·unit·(max(`floor`, |f(z)|) + `growth`·|z|) + `error`.
    """

    formula: Callable[[Tensor], Tensor]
    bends: tuple[float, ...] = ()
    lipschitz: float | None = None
    domain: Callable[[Range], Tensor] | None = None
    jumps: bool = False
    period: float | None = None
    rise: float = 0.0
    ulps: float = 16.0
    floor: float = 1.0
    growth: float = 0.0
    error: float = 0.0


Maker = TypeVar("Maker", bound=Callable[..., Function])
EXAMPLES: list[Callable[[], Function]] = []


def function(*arguments: tuple[float, ...]) -> Callable[[Maker], Maker]:
    """Registers a function, for the tests to check with each tuple of `arguments`, or with none."""

    def register(make: Maker) -> Maker:
        cached = cache(make)
        EXAMPLES.extend(partial(cached, *each) for each in arguments or [()])
        return cast(Maker, cached)

    return register


@function()
def sigmoid() -> Function:
    return Function(torch.sigmoid, (0.0,), 0.25)


@function()
def tanh() -> Function:
    return Function(torch.tanh, (0.0,), 1.0)


@function()
def erf() -> Function:
    return Function(torch.erf, (0.0,), 1.1284)


@function()
def atan() -> Function:
    return Function(torch.atan, (0.0,), 1.0)


@function()
def asinh() -> Function:
    return Function(torch.asinh, (0.0,), 1.0)


@function()
def gelu() -> Function:
    return Function(functional.gelu, (-math.sqrt(2), math.sqrt(2)), 1.129, growth=1)


@function()
def gelu_tanh() -> Function:
    return Function(
        partial(functional.gelu, approximate="tanh"), (-1.41850400879083, 1.41850400879083), 1.129, growth=1
    )


@function()
def silu() -> Function:
    return Function(functional.silu, (-2.39935728051547, 2.39935728051547), 1.1, growth=1)


@function()
def mish() -> Function:
    return Function(functional.mish, (-2.25637639636079, 1.49057117948543), 1.089, growth=1)


@function()
def hardswish() -> Function:
    return Function(functional.hardswish, (-3.0, 3.0), 1.5)


@function((1, 1, 1), (1.67, 1.05, 1), (2, 1, 0.5), (-0.5, 1, 1))
def elu(alpha: float, scale: float, input_scale: float) -> Function:
    formula = partial(torch.ops.aten.elu, alpha=alpha, scale=scale, input_scale=input_scale)
    lipschitz = abs(scale) * max(1, abs(alpha * input_scale)) if input_scale > 0 else None
    # Where the exponential grows, the rounding of its argument t moves it by up to 2t ulps, and t is below 89.
    return Function(formula, (0.0,), lipschitz, ulps=16 if input_scale > 0 else 256, floor=abs(alpha * scale))


@function((1, 20), (5, 10))
def softplus(beta: float, threshold: float) -> Function:
    """For a positive `beta`. Past the `threshold`, torch returns z itself. One above 88 would let it overflow."""
    return Function(
        lambda z: -functional.logsigmoid(-beta * z) / beta,
        lipschitz=1.0,
        floor=1 / beta,
        error=math.log1p(math.exp(-threshold)) / beta,
    )


@function()
def exp() -> Function:
    return Function(torch.exp, floor=0)


@function()
def sinh() -> Function:
    return Function(torch.sinh, (0.0,))


@function()
def cosh() -> Function:
    return Function(torch.cosh)


@function()
def log() -> Function:
    # Some processors flush the numbers below 1e-38 to zero.
    return Function(torch.log, domain=lambda z: z.low > 1e-37)


@function((2,), (3,), (4,), (0.5,), (1.5,), (-0.5,), (-1,), (-2,))
def power(exponent: float) -> Function:
    def domain(z: Range) -> Tensor:
        if exponent % 1:
            return z.low >= 0 if exponent > 0 else z.low > 1e-37
        return (z.low > 1e-37) | (z.high < -1e-37) | (exponent > 0)

    # An exponent that is rounded to float32 moves the result by up to its logarithm, in ulps.
    ulps = 16 if 2 * exponent == round(2 * exponent) else 128
    bends = (0.0,) if exponent < 0 or exponent % 2 else ()
    return Function(lambda z: z.pow(exponent), bends, domain=domain, ulps=ulps, floor=0, error=1e-18 * (exponent < 1))


@function()
def sin() -> Function:
    return Function(torch.sin, (0.0, math.pi), 1.0, period=2 * math.pi, growth=1)


@function()
def cos() -> Function:
    return Function(torch.cos, (math.pi / 2, 3 * math.pi / 2), 1.0, period=2 * math.pi, growth=1)


@function()
def sign() -> Function:
    return Function(torch.sign, (0.0,), jumps=True, ulps=0)


@function()
def floor() -> Function:
    return Function(torch.floor, (0.0,), jumps=True, period=1, rise=1, ulps=0)


@function()
def nearest() -> Function:
    """Rounds to the nearest whole number, and a tie to the even one."""
    return Function(torch.round, (0.5, 1.5), jumps=True, period=2, rise=2, ulps=0)


@function((0.5, -2), (-1, 3))
def threshold(at: float, value: float) -> Function:
    """z above `at`, and `value` elsewhere."""
    return Function(lambda z: z.where(z > at, value), (at,), jumps=True, ulps=0)
