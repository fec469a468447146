"""LSTM, GRU and plain recurrent layers, unrolled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from sepbench_verifiers.graph.aten.operands import NoRule, Rule, Traced
from sepbench_verifiers.graph.builder import Builder

State: TypeAlias = tuple[Tensor, ...]
"""The hidden vector, and for an LSTM its cell."""
Cell: TypeAlias = Callable[[Tensor, State, Sequence[Tensor | None]], State]
"""From an input, a state and the layer's two weights and two biases, to the next state."""


def _gates(x: Tensor, hidden: Tensor, weights: Sequence[Tensor | None], factors: Sequence[float]) -> Tensor:
    """The inputs of the gates, times their `factors`. Each is one sum, which a kernel may take in any order."""
    across, along, *biases = weights
    assert across is not None and along is not None
    columns = [each[:, None] for each in biases if each is not None]
    both = torch.cat([x, hidden, x.new_ones(len(x), len(columns))], 1)
    factor = across.new_tensor(factors).repeat_interleave(len(across) // len(factors))
    return functional.linear(both, torch.cat([across, along, *columns], 1) * factor[:, None])


def _lstm(x: Tensor, state: State, weights: Sequence[Tensor | None]) -> State:
    """By tanh z = 2·σ(2z) − 1, all four gates are one node, and are bounded together."""
    enter, forget, new, leave = _gates(x, state[0], weights, (1, 1, 2, 1)).sigmoid().chunk(4, 1)
    cell = enter * (2 * new - 1)
    if isinstance(state[1], Traced) or state[1].any():
        cell = cell + forget * state[1]
    return leave * cell.tanh(), cell


def _gru(x: Tensor, state: State, weights: Sequence[Tensor | None]) -> State:
    gates = [None if each is None else each[: len(each) // 3 * 2] for each in weights]
    reset, keep = _gates(x, state[0], gates, (1, 1)).sigmoid().chunk(2, 1)
    across, along, first, second = (None if each is None else each.chunk(3)[2] for each in weights)
    assert across is not None and along is not None
    new = (functional.linear(x, across, first) + reset * functional.linear(state[0], along, second)).tanh()
    return (new + keep * (state[0] - new),)


def _plain(activation: Rule, x: Tensor, state: State, weights: Sequence[Tensor | None]) -> State:
    return (activation(_gates(x, state[0], weights, (1,))),)


def _step(cell: Cell, graph: Builder, x: Tensor, state: Tensor | list[Tensor], *weights: Tensor | None) -> object:
    result = cell(x, _state(state), [*weights, None, None][:4])
    return result if len(result) > 1 else result[0]


def _layers(
    cell: Cell,
    graph: Builder,
    x: Tensor,
    first: Tensor | list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    if train and dropout and num_layers > 1:
        raise NoRule("with dropout")
    steps, sides, finals = list(x.unbind(int(batch_first))), 1 + bidirectional, []
    each, used = len(params) // (num_layers * sides), 4 if has_biases else 2
    for layer in range(num_layers):
        outputs = []
        for side in range(sides):
            at, order = layer * sides + side, -1 if side else 1
            own, state, hidden = params[at * each : (at + 1) * each], tuple(s[at] for s in _state(first)), []
            for step in steps[::order]:
                state = cell(step, state, [*own[:used], None, None][:4])
                state = (functional.linear(state[0], own[-1]), state[1]) if each > used else state
                hidden.append(state[0])
            outputs.append(hidden[::order])
            finals.append(state)
        steps = [torch.cat(parts, 1) for parts in zip(*outputs, strict=True)]
    return torch.stack(steps, int(batch_first)), *(torch.stack(parts) for parts in zip(*finals, strict=True))


def _state(given: Tensor | list[Tensor]) -> State:
    return (given,) if isinstance(given, Tensor) else tuple(given)


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_plain, torch.tanh),
    "rnn_relu": partial(_plain, torch.relu),
}
RULES: dict[str, Rule] = {
    **{f"{name}.input": partial(_layers, cell) for name, cell in CELLS.items()},
    **{f"{name}_cell": partial(_step, cell) for name, cell in CELLS.items()},
}
