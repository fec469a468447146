"""What a verifier must do, tried on undefended models. Each function is a check of its name."""

import copy
import math
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from sepbench.authoring.defense_checks import attack_certificate
from sepbench.authoring.trial import Ground, Trial, require
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.geometry import norm_name
from sepbench.contracts.model import Model
from sepbench.contracts.randomness import global_seed
from sepbench.contracts.stage import Query
from sepbench.contracts.target import Target
from sepbench.plugins.registry import default_name
from sepbench.scoring.candidates import shaped
from sepbench.scoring.lineup import proof_methods
from sepbench.scoring.stages import call


@dataclass(frozen=True)
class Radii:
    """One method's radii for a ground's correctly classified points."""

    ground: Ground
    norm: float
    name: str
    radius: Tensor

    def __str__(self) -> str:
        return f"in ℓ{norm_name(self.norm)}, {self.name}"


def _grounds(trial: Trial) -> list[Ground]:
    """The trial's own model and, on the small task, a ReLU network with about the same answers."""
    ground = trial.ground
    if trial.dataset is not None:
        return [ground]
    d, linear = ground.task.dimension, copy.deepcopy(ground.base.source)
    assert isinstance(linear, nn.Linear)
    with global_seed(0):
        hidden = nn.Linear(d, d).requires_grad_(False)
    hidden.weight.mul_(0.2).add_(torch.eye(d))
    hidden.bias.fill_(-0.1)
    base = Model(nn.Sequential(hidden, nn.ReLU(), linear).eval(), ground.task.classes)
    return [ground, replace(ground, base=base)]


def answers(trial: Trial) -> list[Radii]:
    """Every method that applies, to every model, in every norm."""

    def in_norm(norm: float) -> list[Radii]:
        made, refusals = [], ["it has no methods"]
        for ground in _grounds(trial):
            setting, points = ground.setting(norm), ground.points
            points = points[ground.base(points.x) == points.y]
            for method in proof_methods(trial.plugin, setting, seed=0):
                lower, radii = torch.zeros(len(points), dtype=torch.float64), setting.threat.eps
                x, y = points.x.clone(), points.y.clone()
                query = Query(x, y, setting.threat.norm, setting.box, lower, lower + math.inf, radii, method.budget)
                try:
                    with global_seed(0):
                        evidence = call(method, Target(ground.base, setting, points), query)
                except NotApplicable as error:
                    refusals.append(str(error))
                    continue
                if evidence.candidates is not None:
                    shaped(evidence.candidates, points.x, method.name)
                radius = lower if evidence.radius is None else torch.as_tensor(evidence.radius)
                require(radius.shape == (len(points),), f"{method.name} gave radii of shape {tuple(radius.shape)}.")
                made.append(Radii(ground, norm, method.name, radius))
        if not made:
            raise NotApplicable(refusals[-1])
        return made

    return [answer for made in trial.in_each_norm(in_norm) for answer in made]


_first_answers = lru_cache(maxsize=1)(answers)


def builds(trial: Trial) -> None:
    require(trial.ground, "the factory must return a stage.")


def shapes(trial: Trial) -> None:
    for answer in _first_answers(trial):
        require(not answer.radius.isnan().any(), f"{answer} gave a radius of NaN. Give 0 where nothing is proved.")


def seeding(trial: Trial) -> None:
    for first, second in zip(_first_answers(trial), answers(trial), strict=True):
        require(torch.equal(first.radius, second.radius), f"{first} gave other radii the second time. Is it timed?")


def proves_something(trial: Trial) -> None:
    require(any(answer.radius.any() for answer in _first_answers(trial)), "it proved no point safe, at a small ε.")


def certificate(trial: Trial) -> None:
    """The strong adversary attacks every certified point."""
    undefended = trial.registry.bind("defense", default_name("defense"))
    proved = {(id(answer.ground), answer.norm): answer for answer in _first_answers(trial) if answer.radius.any()}
    for answer in proved.values():
        attack_certificate(trial, answer.ground, answer.norm, undefended, trial.plugin)


TESTS = (builds, shapes, seeding, proves_something, certificate)
