"""Seeks a wrong cube among too many to list, by the base model's gradient at the voters."""

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_defenses.partition.arrays import Floats, Ints, blocks
from sepbench_defenses.partition.schemes import CubeSchemeB
from sepbench_defenses.partition.search.inquiry import INSIDE, Inquiry, Reach
from sepbench_defenses.partition.search.strides import Strides

_RIVALS = 3
_ROUNDS = 3
_VOTERS = 16


def climb(inquiry: Inquiry, scheme: CubeSchemeB, rows: Ints, logits: sepbench.Logits, hair: Floats) -> None:
    """For a few rival labels, go to the cube where the rival's lead would be greatest if it were linear, and repeat.

    Each point enters a cube by its `hair`.
    """
    reach, cubes, voters = inquiry.reach, scheme.partition, torch.from_numpy(scheme.voters[:_VOTERS])
    inside = Reach(reach.moves, reach.budget * (1 if reach.moves.rules.whole else INSIDE), reach.frame)
    for part in blocks(len(rows), voters.numel()):
        here = rows[part]
        strides = Strides.of(inside, here, cubes, -2 * float(hair[here].max()))
        y = torch.from_numpy(inquiry.y[here])
        with torch.no_grad():
            scores = _mean_scores(logits, voters + cubes.side * strides.keys[:, None].double())
        wrong = torch.from_numpy(inquiry.wrong(np.arange(scores.shape[1])[None], here[:, None]))
        rivals = scores.nan_to_num().masked_fill(~wrong, -torch.inf).argsort(dim=1, descending=True, stable=True)
        for rival in rivals.T[: min(_RIVALS, int(wrong.sum(1).max()))]:
            keys, gains = strides.keys.clone(), torch.zeros_like(strides.up.free)
            for _ in range(_ROUNDS):
                left = torch.from_numpy(inquiry.undecided[here]).nonzero()[:, 0]
                if not len(left):
                    break
                seats = voters + cubes.side * keys[left, None].double()
                gains[left] = gains[left] / 2 + _slopes(logits, seats, y[left], rival[left])
                keys[left] = strides.keys[left] + strides[left].best(gains[left, None])[:, 0].long()
                points = here[left.numpy()]
                corners, depth = cubes.corner(keys[left].numpy()) - reach.z[points], hair[points, None]
                moves = np.clip(0, corners + depth, corners + cubes.side - depth)
                inquiry.offer(points, moves * (keys[left] != strides.keys[left]).numpy())


def _mean_scores(logits: sepbench.Logits, seats: Tensor) -> Tensor:
    return logits(seats.flatten(0, 1).float()).reshape(*seats.shape[:2], -1).mean(1)


def _slopes(logits: sepbench.Logits, seats: Tensor, y: Tensor, rival: Tensor) -> Tensor:
    """(n, d): how the rival's mean lead at `seats` (n, voters, d) grows as they all move. 0 without a gradient."""
    shift = torch.zeros_like(seats[:, :1], requires_grad=True)
    try:
        with torch.enable_grad():
            scores = _mean_scores(logits, seats + shift)
            lead = (scores.gather(1, rival[:, None]) - scores.gather(1, y[:, None])).sum()
            return torch.autograd.grad(lead, shift, materialize_grads=True)[0][:, 0].nan_to_num(0, 0, 0)
    except RuntimeError:  # The model runs without a gradient, so that is what torch refuses.
        return torch.zeros_like(seats[:, 0])
