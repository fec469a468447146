"""One sound plugin of each kind, which its parameter `fault` breaks in one way."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import sepbench


@dataclass
class HalfSpaces:
    """Two cells, on either side of a plane across the first two features. It offers every optional protocol."""

    fault: str
    offset: float
    classes: int

    def margin(self, x):
        return x[:, 1].double() - x[:, 0].double() - self.offset

    def __call__(self, x):
        noise = {
            "repeatable": lambda: torch.randn(len(x)),
            "batch-independence": lambda: -1e-3 * len(x) * (x[:, 2] > 0.3),
        }
        labels = (self.margin(x) + noise.get(self.fault, float)() > 0).long()
        if self.fault == "inputs-unchanged":
            x.mul_(2)
        spoilt = {
            "shapes": labels[:, None],
            "shapes/float": labels.float(),
            "shapes/squeezed": labels.squeeze(),
            "label-range": labels * 7,
        }
        return spoilt.get(self.fault, labels)

    def padding(self, x, norm):
        return self.radius(x, norm) * (3 if self.fault == "cells/padding" else 1)

    def radius(self, x, norm):
        return 0.999 * self.margin(x).abs() / 2 ** (1 / sepbench.dual_norm(norm))

    def cells(self, x):
        return (self.margin(x) > 0).long() * (self.fault != "cells")

    def certify(self, x, y, threat):
        if not self.fault.startswith(("certificate", "none", "needs-plane")):
            return None  # Other faults would trip the attack on it, or make it false.
        radius = self.radius(x, 2 if self.fault == "certificate/norm" else threat.norm)
        factor = {"certificate": 1.5, "certificate/alpha": 10}.get(self.fault, 1)
        return sepbench.Certificate(factor * radius, alpha=0.001 * (self.fault == "certificate/alpha"))

    def logits(self, x):
        margin = self.margin(x.detach() if self.fault == "gradients" else x).float()
        return torch.stack([-margin, margin, margin * 0 - 9], 1)[:, : self.classes]

    def candidates(self, x, y, threat):
        return x[:, :1] if self.fault == "candidates" else x.roll(1, 0)

    def redraw(self, generator):
        return replace(self, offset=draw(generator, seeded=self.fault != "redraw"))

    def statistics(self, x):
        return {"cells": [2] if self.fault == "reported-values" else 2}


def draw(generator, seeded):
    """Unseeded draws take turns far apart, so that no test can pass by luck."""
    return 0.1 * float(torch.rand((), generator=generator)) if seeded else next(TURNS) % 3 * 0.3 - 0.3


TURNS = iter(range(10**6))


@sepbench.defense("faulty-defense")
def faulty_defense(setting, *, fault="none"):
    if fault == "needs-plane" and setting.dimension != 2:
        raise sepbench.NotApplicable("it needs two dimensions")
    if fault == "inputs-unchanged/data":
        setting.unlabeled.mul_(0.5)
    classifier = HalfSpaces(fault, draw(setting.generator, seeded=fault != "seeding"), setting.classes)
    if fault == "builds":
        return None
    # These faults would give a cell two labels as well.
    return classifier.__call__ if fault in ("repeatable", "batch-independence", "inputs-unchanged") else classifier


@sepbench.attack("faulty-attack")
def faulty_attack(setting, *, fault="none"):
    def attack(target, x, y, eps):
        goals = setting.train.x[:20, None].expand(-1, *x.shape)
        if fault == "seeding":
            goals = goals + float(np.random.default_rng().random())
        if fault == "within-box":
            goals = 3 * goals - 1
        box = None if fault == "within-box" else setting.box
        found = sepbench.shrink(x, goals, eps * (1.01 if fault == "within-eps" else 1), setting.threat.norm, box)
        if fault == "inputs-unchanged":
            x += 1
        target.fooled(found, y)
        return {"shapes": found[..., :1], "finds-errors": x}.get(fault, found)

    # It needs 20 queries a point, which it gets in all norms but one.
    short = fault == "query-budget" and setting.threat.norm == 1
    return 3 if fault == "builds" else sepbench.Step("faulty", attack, budget=19 if short else 20)


@sepbench.dataset("faulty-dataset")
def faulty_dataset(generator, *, fault="none"):
    y = torch.arange(3000) % 2
    x = torch.randn(3000, 2, generator=generator) + y[:, None] * torch.tensor([-1.0, 1.0])
    x = x + draw(generator, seeded=fault != "seeding")
    task = sepbench.Task.from_arrays(x, y, model="linear:epochs=1", closed_form=lambda norm, eps: 0.5)
    changes = {
        "builds": {"model": "no-such-model"},
        "shapes": {"shape": (3, 3)},
        "every-class": {"class_names": ("a", "b", "c"), "test": sepbench.Split(task.test.x, task.test.y * 2)},
        "shuffled": {"test": task.test[task.test.y.argsort()]},
        "held-out": {"unlabeled": x},
        "closed-form": {"closed_form": lambda norm, eps: 0.0},
    }
    return replace(task, **changes.get(fault, {}))


class NearestMean(torch.nn.Module):
    def __init__(self, fault, classes, dimension):
        super().__init__()
        self.fault, self.scale = fault, 1.0
        self.register_buffer("means", torch.zeros(classes, dimension))

    def forward(self, x):
        x = x.round() if self.fault == "gradients" else x
        scores = -(x[:, None] - self.scale * self.means).square().sum(2)
        return {"shapes": scores[:, :1], "learns": -scores}.get(self.fault, scores)


@sepbench.model("faulty-model")
def faulty_model(training, *, fault="none"):
    module = NearestMean(fault, training.classes, training.dimension)

    def train(generator):
        for label in range(training.classes):
            module.means[label] = training.train.x[training.train.y == label].mean(0)
        module.means[0] += draw(generator, seeded=fault != "seeding")
        if fault == "stored-weights":
            module.scale = 0.1
            module.means *= 10

    training.fit(module, train)
    return (lambda x: module(x).argmax(1) + 1) if fault == "label-range" else module


@sepbench.verifier("faulty-verifier")
def faulty_verifier(setting, *, fault="none"):
    def prove(target, query):
        if not isinstance(target.model.source, torch.nn.Linear) or query.norm != 2:
            raise sepbench.NotApplicable("only for linear models in ℓ2")
        weight, scores = target.model.source.weight, target.model.source(query.x)
        gaps = (scores.gather(1, query.y[:, None]) - scores) / torch.cdist(weight, weight)[query.y]
        radius = gaps.scatter(1, query.y[:, None], torch.inf).amin(1).double()
        factor = {"certificate": 1.5, "proves-something": 0, "seeding": 1 / (2 + next(TURNS))}.get(fault, 0.99)
        return sepbench.Evidence(factor * (radius[:, None] if fault == "shapes" else radius))

    return 7 if fault == "builds" else prove
