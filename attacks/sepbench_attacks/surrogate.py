"""Where there are only labels: trains a network to answer as the defense does, and attacks that (Papernot et al. 2017).

It learns first from the data, then from its own adversarial examples, where it and the defense are likeliest to differ.
At a point where its attack fails, its gradient is the first guess at the normal of the defense's boundary.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

import sepbench
from sepbench import ABSTAIN, Method, NotApplicable, Setting
from sepbench_attacks import normals
from sepbench_attacks.apgd.attack import follow
from sepbench_attacks.gradients import likeliest
from sepbench_attacks.guides.guide import Guide, View, gradient
from sepbench_attacks.line_search import pool
from sepbench_attacks.plan import Budget, Plan, by_dimension
from sepbench_attacks.probe import BLOCK, Probe, found

_OWN = 600
"""The queries that each point keeps for trying the results."""
_ROUNDS, _BATCH, _PASSES = 16, 64, 3
_FEWEST = 32 * _ROUNDS


@sepbench.attack("surrogate")
def surrogate(setting: Setting, *, budget: Budget = "auto") -> Method:
    """Trains a network on the defense's labels, transfers APGD from it, and corrects its gradient by queries.

    The network is trained once, within the budget of a single point.
    """
    return plan(setting).step(setting, budget)


def plan(setting: Setting) -> Plan:
    return Plan("surrogate", _search, by_dimension(setting, 4000, 12_000, 20_000), 0, width=32)


def _search(probe: Probe, eps: float) -> Tensor:
    own = min(_OWN, probe.budget // 4)
    local = (
        0 if probe.target.random or probe.target.sampled else min(normals.queries(probe.dimension), probe.budget // 2)
    )
    queries = min(probe.budget - own - local, 8 * BLOCK // probe.dimension)
    if queries < _FEWEST:
        raise NotApplicable("it has too few queries to learn from, or too large inputs to keep; use hyperplane")
    key = learn, probe.seed, queries
    if key not in probe.target.notes:
        with sepbench.global_seed(probe.seed), torch.enable_grad():
            probe.target.notes[key] = learn(probe, queries)
    student = probe.target.notes[key]
    guide = Guide(probe.target, student.view, "surrogate", 512, gated=probe.target.rejection)
    guide = guide.aimed(probe.moves.rules.target)
    best = follow([guide], replace(probe, budget=own), eps)
    if local and (left := ~found(best)).any():
        rest = replace(probe[left], budget=local)
        best[left] = normals.correct(rest, likeliest(rest, guide, eps, 3).slope, eps)
    return best


class Student(nn.Module):
    """A small network with a smooth gradient. Its last score is for abstaining."""

    def __init__(self, data: Tensor, shape: tuple[int, ...], classes: int, least: Tensor) -> None:
        super().__init__()
        image = len(shape) > 1 and min(shape[-2:]) >= 12
        spread = data.var(0, correction=0)
        self.centre, self.scale = data.mean(0), ((spread.mean() if image else spread) + least.square().float()).sqrt()
        layers: list[nn.Module] = [nn.Linear(data.shape[1], 128), nn.SiLU(), nn.Linear(128, 128)]
        if image:
            channels, height, width = shape = (math.prod(shape[:-2]), *shape[-2:])
            layers = [nn.Unflatten(1, shape), nn.Conv2d(channels, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 4, 2, 1)]
            layers += [nn.SiLU(), nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 128)]
        self.layers = nn.Sequential(*layers, nn.SiLU(), nn.Linear(128, classes + 1))

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.layers((x - self.centre) / self.scale)
        return scores

    def view(self, x: Tensor) -> View:
        scores = self(x)
        return View(scores[:, :-1], scores[:, :-1].logsumexp(1) - scores[:, -1])


def learn(probe: Probe, queries: int) -> Student:
    """Spends `queries`, in a way that does not depend on the probe's points. Uses torch's global generator."""
    setting, data, points = probe.setting, pool(probe).x, probe.target.points.x
    size = setting.threat.reach / sepbench.norm_ratio(2, probe.norm, probe.dimension) / probe.dimension**0.5
    student = Student(data, setting.shape, setting.base.classes, size * probe.typical_unit()).to(data.device)
    optimiser = torch.optim.Adam(student.parameters(), fused=True)
    each = queries // _ROUNDS
    inputs, labels = data.new_empty(each * _ROUNDS, probe.dimension), probe.y.new_empty(each * _ROUNDS)
    for turn in range(_ROUNDS):
        fresh = slice(turn * each, (turn + 1) * each)
        if turn < 2:
            ends = data[torch.randint(len(data), (2, each)).to(data.device)]
            inputs[fresh] = torch.lerp(ends[0], ends[1], 0.5 * turn * torch.rand(each, 1).to(data))
        else:
            chosen = points[torch.randint(len(points), (each,)).to(data.device)]
            inputs[fresh] = torch.cat([_doubtful(student, part, setting) for part in chosen.split(256)])
        answers = probe.target(inputs[fresh])
        labels[fresh] = answers.masked_fill(answers == ABSTAIN, setting.base.classes)
        steps = _PASSES * math.ceil(each / _BATCH)
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = 0.004 * (1 - (turn + step / steps) / _ROUNDS)
            rows = torch.randint(fresh.stop, (_BATCH,)).to(data.device)
            optimiser.zero_grad()
            nn.functional.cross_entropy(student(inputs[rows]), labels[rows]).backward()
            optimiser.step()
    return student.requires_grad_(False)


def _doubtful(student: Student, x: Tensor, setting: Setting) -> Tensor:
    """Inputs near `x` and near the student's boundary: a random move, then a step toward one of the nearest rivals."""
    moves, reach = setting.moves(x), setting.threat.reach
    noise = torch.randn(x.shape).to(x)
    z = x + moves.steepest(noise, 3 * reach * torch.rand(len(x)).to(x))
    scores = student(z.requires_grad_())
    top = scores.topk(3).values
    lead = top.gather(1, 1 + (torch.rand(len(x), 1) < 0.25).long().to(x.device))[:, 0] - top[:, 0]
    slope, z = gradient(lead, z), z.detach()
    move = setting.moves(z).steepest(slope, reach)
    share = (-lead.detach() / (slope * move).sum(1)).nan_to_num(1).clamp(max=4) * (0.7 + 0.8 * torch.rand(len(x)).to(x))
    return moves.valid(torch.addcmul(z, share[:, None], move))
