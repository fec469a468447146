"""Looks for a counterexample near the minimisers of the relaxations, by Frank–Wolfe steps on the program itself."""

import torch
from torch import Tensor

from sepbench_verifiers.methods.hinges.ascent import step_work
from sepbench_verifiers.methods.hinges.dual import columns
from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.methods.work import Steps

STEPS = 12
FIRST, DECAY = 0.15, 0.8


def descend(program: Program, goals: Goals, inputs: Tensor) -> Steps[tuple[Tensor, Tensor]]:
    """From `inputs` (moving, g), one for each goal: the least excess of its worst row that was met, and where."""
    moves, weight, bias = program.moves[torch.float32], goals.weight.float(), program.bias.float()
    offset, values = columns(moves.centre, goals.case), torch.empty_like(weight[0])
    least, best = torch.full_like(inputs[0], torch.inf), inputs
    for step in range(STEPS):
        values[: len(inputs)] = inputs
        for layer in program.layers:
            values[layer.outputs] = (layer.weight @ values[layer.inputs]).add_(bias[layer.neurons]).relu_()
        excess, row = ((weight * values).sum(1) + goals.constant.float()).max(0)
        least, best = least.fmin(excess), best.lerp(inputs, (excess < least).float())
        total = weight.gather(0, row.expand(1, len(values), -1))[0]
        for layer in reversed(program.layers):
            layer.weight.transposed.add_product(
                total[layer.outputs] * values[layer.outputs].sign(), total[layer.inputs]
            )
        corner = moves.minimiser(total[: len(inputs), :, None], goals.case)[..., 0] + offset
        inputs = inputs.lerp(corner, FIRST * DECAY**step)
    yield STEPS * step_work(program, False, len(goals)) / 2
    return least, best
