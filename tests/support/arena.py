"""Calls one attack plugin by hand, as the harness would."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch

import sepbench

NORMS = (1, 2, math.inf)
registry = cache(sepbench.Registry)


@dataclass(frozen=True)
class WithLogits:
    """A classifier that answers by `labels`, and offers `logits` as its surrogate."""

    labels: object
    logits: object

    def __call__(self, x):
        return self.labels(x)


@dataclass(frozen=True)
class Arena:
    setting: sepbench.Setting
    classifier: object
    points: sepbench.Split

    @classmethod
    def of(cls, task, classifier, base, eps, norm, seed=0):
        threat = sepbench.Threat(norm, eps if isinstance(eps, tuple) else (eps,))
        model, task = sepbench.Model(base, task.classes), replace(task, schema=replace(task.schema, whole=()))
        return cls(sepbench.Setting.of(task, model, threat, sepbench.generator_for(seed)), classifier, task.test)

    def attack(self, spec, rows=slice(None)):
        """(k, n, d) candidates at the largest ε, and the queries spent. Going over budget raises."""
        step = registry().bind("attack", spec)(self.setting)
        target, points = sepbench.Target(self.classifier, self.setting, self.points), self.points[rows]
        target.allow(step.budget * len(points))
        threat, lower = self.setting.threat, torch.zeros(len(points), dtype=torch.float64)
        known = (lower, lower + math.inf, (threat.reach,), step.budget)
        query = sepbench.Query(points.x, points.y, threat.norm, self.setting.box, *known, rules=threat.rules)
        candidates = (step.method() if isinstance(step, sepbench.Step) else step).stage(target, query).candidates
        return candidates.reshape(-1, *points.x.shape), target.queries

    def distances(self, spec, rows=slice(None)):
        """(n,) from each point to the nearest candidate that is an error; infinite where there is none."""
        points, (candidates, _) = self.points[rows], self.attack(spec, rows)
        candidates = candidates.where(candidates.isfinite(), points.x)
        wrong = torch.stack([self.classifier(each) != points.y for each in candidates])
        return sepbench.distance(candidates, points.x, self.setting.threat.norm).masked_fill(~wrong, math.inf).amin(0)


def at_distance(d, margin, *, offset=0.0, points=16, box=None):
    """A task whose points all lie `margin` from a plane in ℓ2, and the linear layer that is that plane."""
    generator = torch.Generator().manual_seed(d)
    normal = torch.nn.functional.normalize(torch.randn(d, generator=generator), dim=0)
    x, y = margin * torch.randn(points + 40, d, generator=generator), torch.arange(points + 40) % 2
    x = x + (margin * (2 * y - 1) - x @ normal)[:, None] * normal + offset
    layer = torch.nn.Linear(d, 2)
    with torch.no_grad():
        layer.weight.copy_(torch.stack([-normal, normal]))
        layer.bias.copy_(-offset * layer.weight.sum(1))
    return sepbench.Task.from_arrays(x[points:], y[points:], x[:points], y[:points], box=box), layer


def labels_of(scores):
    """The answers of `scores`, with nothing to trace."""

    def labels(x):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            return scores(x.detach()).argmax(1)

    return labels
