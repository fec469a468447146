"""ONNX's RNN, GRU and LSTM, unrolled, with their default activations."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.onnx.refusal import only

State: TypeAlias = tuple[Tensor, ...]
Cell: TypeAlias = Callable[[Tensor, State, Tensor, Tensor], State]
"""From the input's part of the gates, the state, and the recurrent weight and bias, to the next state."""


def _unrolled(
    cell: Cell,
    x: Tensor,
    weights: Sequence[Any],
    lengths: Tensor | None,
    first: Sequence[Any],
    direction: str,
    layout: int,
) -> State:
    """Every hidden state, and then the last of each part of the state."""
    only("direction", direction, "forward", "reverse", "bidirectional")
    (w, r, b), x = weights, x.transpose(0, 1) if layout else x
    if lengths is not None:
        only("sequences of other lengths", bool((lengths != len(x)).any()), False)
    b = w.new_zeros(len(w), 2 * w.shape[1]) if b is None else b
    zeros = w.new_zeros(len(w), x.shape[1], r.shape[2])
    first = [zeros if each is None else each.transpose(0, 1) if layout else each for each in first]
    ways = []
    for way in range(len(w)):
        own, recurrent = b[way].chunk(2)
        gates, state, hidden = functional.linear(x, w[way], own), tuple(each[way] for each in first), {}
        for step in reversed(range(len(x))) if way or direction == "reverse" else range(len(x)):
            state = cell(gates[step], state, r[way], recurrent)
            hidden[step] = state[0]
        ways.append((torch.stack([hidden[step] for step in range(len(x))]), *state))
    every, *last = (torch.stack(parts, -3) for parts in zip(*ways, strict=True))
    return (every.permute(2, 0, 1, 3), *(each.transpose(0, 1) for each in last)) if layout else (every, *last)


def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = ("Tanh",),
) -> State:
    only("activations", set(activations), {"Tanh"}, {"Relu"})
    activation = torch.tanh if "Tanh" in activations else torch.relu

    def cell(gates: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
        return (activation(gates + functional.linear(state[0], weight, bias)),)

    return _unrolled(cell, x, (w, r, b), lengths, [h], direction, layout)


def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    activations: Sequence[str] = (),
) -> State:
    only("activations", list(activations), [], ["Sigmoid", "Tanh"] * len(w))
    size = r.shape[2]

    def cell(gates: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
        (old,), both, last = state, slice(2 * size), slice(2 * size, None)
        update, reset = (gates[:, both] + functional.linear(old, weight[both], bias[both])).sigmoid().chunk(2, 1)
        if linear_before_reset:
            carried = reset * functional.linear(old, weight[last], bias[last])
        else:
            carried = functional.linear(reset * old, weight[last], bias[last])
        return ((1 - update) * (gates[:, last] + carried).tanh() + update * old,)

    return _unrolled(cell, x, (w, r, b), lengths, [h], direction, layout)


def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    input_forget: int = 0,
    activations: Sequence[str] = (),
) -> State:
    only("activations", list(activations), [], ["Sigmoid", "Tanh", "Tanh"] * len(w))
    only("input_forget", input_forget, 0)
    only("peepholes", peepholes is not None and bool(peepholes.any()), False)

    def cell(gates: Tensor, state: State, weight: Tensor, bias: Tensor) -> State:
        enter, leave, keep, new = (gates + functional.linear(state[0], weight, bias)).chunk(4, 1)
        memory = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
        return leave.sigmoid() * memory.tanh(), memory

    return _unrolled(cell, x, (w, r, b), lengths, [h, c], direction, layout)


RECURRENT: dict[str, Callable[..., Any]] = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}
