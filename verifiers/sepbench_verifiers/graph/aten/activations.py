"""Functions of one variable."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.aten.operands import NoRule, Operand, Rule, Traced, constant, stored, with_unknown
from sepbench_verifiers.graph.builder import Builder
from sepbench_verifiers.operators import functions
from sepbench_verifiers.operators.affine import rewritten
from sepbench_verifiers.operators.base import LARGEST
from sepbench_verifiers.operators.curves import Curve
from sepbench_verifiers.operators.functions import Function
from sepbench_verifiers.operators.hinges import Leaky, Relu
from sepbench_verifiers.operators.maxima import FAR


def _curve(make: Callable[..., Function]) -> Rule:
    """`make` takes the operator's other arguments."""

    def rule(graph: Builder, x: Traced, *args: object, **options: object) -> Tensor:
        return graph.apply(Curve(x.numel(), make(*args, **options), graph.unit), x.ids).view(x.shape)

    return rule


def _relu(graph: Builder, x: Traced) -> Tensor:
    return graph.apply(Relu(x.numel()), x.ids).view(x.shape)


def _leaky(graph: Builder, x: Traced, slope: Operand = 0.01) -> Tensor:
    return graph.apply(Leaky(graph.flat(constant(slope).expand(x.shape)), graph.unit), x.ids).view(x.shape)


def _extreme(sign: int, graph: Builder, x: Operand, other: Operand) -> Tensor:
    """The larger of two operands, or with a `sign` of −1 the smaller."""
    x, other = (x, other) if isinstance(x, Traced) else (other, x)
    assert isinstance(x, Traced)
    if isinstance(other, Traced):
        return graph.ordered(x.ids, other.ids)[int(sign < 0)]
    ids, limit = torch.broadcast_tensors(x.ids, stored(x, other).to(x.device))
    if (sign * limit < -FAR).any():
        # The sum below would lose the digits of x beside such a limit.
        idle = sign * limit <= -LARGEST
        return ids.clone() if idle.all() else graph.ordered(ids, ids.where(idle, graph.constant(limit)))[int(sign < 0)]
    if sign > 0 and not limit.any():
        return _relu(graph, x.holding(ids))

    def shifted(ids: Tensor, by: Tensor) -> Tensor:
        source, signed = graph.scaled(ids, sign)
        return graph.add(rewritten(signed, bias=graph.flat(by)), source)

    return shifted(_relu(graph, x.holding(shifted(ids, -sign * limit))), limit).view(ids.shape)


def _clamp(graph: Builder, x: Traced, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else x.holding(_extreme(1, graph, x, min))
    return x.ids if max is None else _extreme(-1, graph, x, max)


def _power(graph: Builder, x: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, Traced):
        if not (constant(x) > 0).all():
            raise NoRule("of a base that is not positive")
        return (exponent * constant(x).log().to(exponent.dtype)).exp()
    assert isinstance(x, Traced)
    powers = constant(exponent).unique().tolist()
    if len(powers) > 1:
        raise NoRule("with several exponents")
    base: Tensor = torch.broadcast_tensors(x, torch.as_tensor(exponent))[0]
    if powers[0] in (0, 1):
        return base.clone() if powers[0] else torch.ones_like(base)
    result: Tensor = _curve(functions.power)(graph, base, powers[0])
    return result


def _gelu(approximate: str = "none") -> Function:
    return {"none": functions.gelu, "tanh": functions.gelu_tanh}[approximate]()


def _softplus(beta: float = 1, threshold: float = 20) -> Function:
    if beta <= 0 or not 0 <= threshold <= 88:
        raise NoRule("with a negative argument, or a threshold above 88")
    return functions.softplus(beta, threshold)


def _threshold(graph: Builder, x: Traced, threshold: float, value: float) -> Tensor:
    if threshold == value:
        return _extreme(1, graph, x, value)
    result: Tensor = _curve(functions.threshold)(graph, x, float(stored(x, threshold)), float(stored(x, value)))
    return result


def _round(graph: Builder, x: Traced, decimals: int = 0) -> Tensor:
    return (x * 10.0**decimals).round() / 10.0**decimals if decimals else _curve(functions.nearest)(graph, x)


def _glu(graph: Builder, x: Traced, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


PLAIN = "sigmoid tanh erf atan asinh silu mish hardswish exp sinh cosh log sin cos sign floor"

RULES: dict[str, Rule] = {
    "relu": _relu,
    "leaky_relu": _leaky,
    "_prelu_kernel": _leaky,
    "abs": lambda graph, x: _leaky(graph, x, -1.0),
    "maximum": partial(_extreme, 1),
    "minimum": partial(_extreme, -1),
    "clamp_min": partial(_extreme, 1),
    "clamp_max": partial(_extreme, -1),
    "clamp": _clamp,
    "hardtanh": lambda graph, x, low=-1, high=1: _clamp(graph, x, low, high),
    "hardsigmoid": lambda graph, x: (x + 3).clamp(0, 6) / 6,
    "softshrink": lambda graph, x, lambd=0.5: (x - lambd).relu() - (-x - lambd).relu(),
    "hardshrink": lambda graph, x, lambd=0.5: torch.threshold(x, lambd, 0) - torch.threshold(-x, lambd, 0),
    "threshold": _threshold,
    **{name: _curve(getattr(functions, name)) for name in PLAIN.split()},
    "gelu": _curve(_gelu),
    "softplus": _curve(_softplus),
    "elu": _curve(lambda alpha=1, scale=1, input_scale=1: functions.elu(alpha, scale, input_scale)),
    "celu": _curve(lambda alpha=1: functions.elu(alpha, 1, 1 / alpha)),
    "log_sigmoid_forward": with_unknown(lambda graph, x: -functional.softplus(-x)),
    "glu": _glu,
    "pow": _power,
    "sqrt": lambda graph, x: x**0.5,
    "rsqrt": lambda graph, x: x**-0.5,
    "reciprocal": lambda graph, x: x**-1,
    "expm1": lambda graph, x: x.exp() - 1,
    "exp2": lambda graph, x: 2**x,
    "log1p": lambda graph, x: (x + 1).log(),
    "log2": lambda graph, x: x.log() / math.log(2),
    "log10": lambda graph, x: x.log() / math.log(10),
    "erfc": lambda graph, x: 1 - x.erf(),
    "tan": lambda graph, x: x.sin() / x.cos(),
    "sgn": _curve(functions.sign),
    "round": _round,
    "ceil": lambda graph, x: -(-x).floor(),
    "trunc": lambda graph, x: x.relu().floor() - (-x).relu().floor(),
}
