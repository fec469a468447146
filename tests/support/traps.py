"""Linear models in disguise, with their true adversarial risk worked out independently of the attacks."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp

import sepbench


@dataclass(frozen=True)
class Linear:
    """Scores x·wᵀ + b in float64, of inputs rounded to multiples of `step` if there is one."""

    w: torch.Tensor
    b: torch.Tensor
    step: float = 0.0

    def seen(self, x):
        return (x / self.step).round() * self.step if self.step else x

    def scores(self, x):
        return self.seen(x).double() @ self.w.T + self.b

    def __call__(self, x):
        """In NumPy, where no attack can trace a gradient."""
        x = x.detach().numpy()
        seen = (x / np.float32(self.step)).round() * np.float32(self.step) if self.step else x
        return torch.from_numpy((seen @ self.w.numpy().T + self.b.numpy()).argmax(1))

    def module(self):
        layer = torch.nn.Linear(self.w.shape[1], len(self.w)).requires_grad_(False)
        layer.weight.copy_(self.w)
        layer.bias.copy_(self.b)
        return layer

    def breakable(self, x, y, eps, norm, box=None):
        """(n,) whether some input within ε gets another label."""
        scores, result = self.scores(x), self(x) != y
        low, high = (box.low, box.high) if box else (-math.inf, math.inf)
        for i in (~result).nonzero()[:, 0].tolist():
            for rival in scores[i].argsort(descending=True)[1:]:
                w, need = (self.w[rival] - self.w[y[i]]).numpy(), float(scores[i, y[i]] - scores[i, rival])
                at = x[i].double().numpy()
                room = np.minimum(np.where(w > 0, high - at, at - low), eps)
                if self.step:
                    first = np.sign(w) * (self.seen(x[i]).double().numpy() - at) + self.step / 2
                    reached = knapsack_reaches(np.abs(w) * self.step, first, self.step, room, eps, norm, need)
                else:
                    reached = greatest_gain(np.abs(w), room, eps, norm) > need
                if reached:
                    result[i] = True
                    break
        return result


def greatest_gain(w, room, eps, norm):
    """max w·δ over 0 ≤ δ ≤ room and ‖δ‖ ≤ ε. Where the room is ε throughout, that is ε times the dual norm."""
    if (room == eps).all():
        return eps * np.linalg.norm(w, sepbench.dual_norm(norm))
    if norm == math.inf:
        return w @ room
    if norm == 1:
        order = np.argsort(-w)
        return w[order] @ np.diff(np.minimum(room[order].cumsum(), eps), prepend=0)
    low, high = 0.0, 1e4 * eps / w.max()
    for _ in range(40):
        t = (low + high) / 2
        low, high = (t, high) if np.linalg.norm(np.minimum(t * w, room)) <= eps else (low, t)
    return w @ np.minimum(low * w, room)


def knapsack_reaches(gain, first, step, room, eps, norm, need):
    """Whether crossings of thresholds, at `first` + k·`step` in each feature, can gain more than `need`."""
    moves = first[:, None] + step * np.arange(int(eps / step) + 1)
    possible = (moves < room[:, None]) & (gain[:, None] > 0)
    gains = np.broadcast_to(gain[:, None], moves.shape)[possible]
    if norm == math.inf or gains.sum() <= need:
        return gains.sum() > need
    costs = np.diff((moves.clip(0) / eps) ** norm, prepend=0)[possible]
    order = np.argsort(costs / gains)
    gains, costs = gains[order], costs[order]
    whole = int((costs.cumsum() < 1).sum())
    if gains[:whole].sum() > need or gains[: whole + 1].sum() <= need:
        return gains[:whole].sum() > need
    limit = LinearConstraint(costs, ub=1 - 1e-6)
    return -milp(-gains / need, constraints=limit, integrality=1, bounds=Bounds(0, 1)).fun > 1


def trap(d, norm, *, classes=2, offset=0.0, scale=1.0, points=200, seed=0):
    """Gaussian data labelled by a linear model, an unrelated model, and the median distance to the boundary."""
    generator = torch.Generator().manual_seed(seed)
    x = (offset + scale * torch.randn(points + 300, d, generator=generator, dtype=torch.float64)).float()
    w = torch.randn(2, classes, d, generator=generator, dtype=torch.float64) / scale
    hidden, unrelated = (Linear(each, -offset * each.sum(1)) for each in w)
    y = hidden(x)
    task = sepbench.Task.from_arrays(x[points:], y[points:], x[:points], y[:points])
    top = hidden.scores(x).topk(2)
    slope = sepbench.length(hidden.w[top.indices[:, 0]] - hidden.w[top.indices[:, 1]], sepbench.dual_norm(norm))
    return task, hidden, unrelated, float((-top.values.diff()[:, 0] / slope).median())
