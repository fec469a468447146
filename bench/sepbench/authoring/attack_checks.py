"""What an attack must do, tried on the undefended base model. Each function is a check of its name."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from sepbench.authoring.trial import POINTS, Ground, Trial, require
from sepbench.contracts.adversary import Oblivious, Step
from sepbench.contracts.box import limits
from sepbench.contracts.errors import BudgetExceeded, NotApplicable
from sepbench.contracts.geometry import distance, length, norm_name, shrink
from sepbench.contracts.randomness import global_seed
from sepbench.contracts.setting import Setting
from sepbench.contracts.stage import Method, Query
from sepbench.contracts.target import Target
from sepbench.contracts.task import Split
from sepbench.scoring.candidates import shaped
from sepbench.scoring.lineup import attack_methods, line_up
from sepbench.scoring.stages import call


@dataclass(frozen=True)
class Attempt:
    """One step's go at the correctly classified `points`. `candidates` (k, n, d) are `x` where it offered none."""

    step: Method
    norm: float
    eps: float
    points: Split
    candidates: Tensor
    over_budget: bool
    spoiled: bool

    def __str__(self) -> str:
        return f"in ℓ{norm_name(self.norm)} at ε = {self.eps:g}, {self.step.name}"


def attempts(trial: Trial) -> list[Attempt]:
    """Every step that applies, in every norm."""

    def in_norm(norm: float) -> list[Attempt]:
        task = trial.ground.copied()
        setting = trial.ground.setting(norm, task)
        adversary = line_up([trial.plugin], setting, POINTS, seed=0)
        made, refusals = [], ["it has no steps"]
        for step in (
            [_as_step(adversary, setting).method()] if isinstance(adversary, Oblivious) else attack_methods(adversary)
        ):
            try:
                made.append(_attempt(step, setting, trial.ground))
            except NotApplicable as error:
                refusals.append(str(error))
        if not made:
            raise NotApplicable(refusals[-1])
        return made

    return [attempt for made in trial.in_each_norm(in_norm) for attempt in made]


_first_attempts = lru_cache(maxsize=1)(attempts)


def _attempt(step: Method, setting: Setting, ground: Ground) -> Attempt:
    points, eps = ground.points, setting.threat.reach
    points = points[ground.base(points.x) == points.y]
    x, y = points.x.clone(), points.y.clone()
    target = Target(ground.base if ground.base.logits else ground.base.__call__, setting, ground.points)
    lower, radii = torch.zeros(len(x), dtype=torch.float64), setting.threat.eps if step.minimal else (eps,)
    try:
        with global_seed(0):
            query = Query(x, y, setting.threat.norm, setting.box, lower, lower + torch.inf, radii, step.budget)
            proposed = call(step, target, query).candidates
        candidates, over_budget = shaped(points.x if proposed is None else proposed, points.x, step.name), False
    except BudgetExceeded:
        candidates, over_budget = points.x[None], True
    given = ((x, points.x), (y, points.y), (setting.train.x, ground.task.train.x))
    spoiled = not all(torch.equal(*pair) for pair in given)
    candidates = candidates.where(candidates.isfinite().all(-1, keepdim=True), points.x)
    return Attempt(step, setting.threat.norm, eps, points, candidates, over_budget, spoiled)


def _as_step(adversary: Oblivious, setting: Setting) -> Step:
    """A player's k queries as candidates. Like those of a minimal attack, they may lie anywhere."""

    def attack(target: Target, x: Tensor, y: Tensor, eps: float) -> Tensor:
        play = adversary.prepare(lambda _: Target(target.classifier, setting, target.points), x, y, eps)
        candidates = x.new_full((adversary.k, *x.shape), torch.nan)
        asked: list[Tensor] = []

        def answer(queries: Tensor) -> Tensor:
            for query in queries.detach().reshape(-1, x.shape[1]):
                if len(asked) == adversary.k:
                    raise BudgetExceeded
                asked.append(query.clone())
            return target.classifier(queries.reshape(-1, x.shape[1]))

        for point in range(len(x)):
            with suppress(BudgetExceeded):
                play(point, answer)
            for turn, query in enumerate(asked):
                candidates[turn, point] = query
            asked.clear()
        return candidates

    return Step("the player", attack, minimal=True)


def builds(trial: Trial) -> None:
    require(trial.ground, "the factory must return an attack.")


def shapes(trial: Trial) -> None:
    for attempt in _first_attempts(trial):
        require(attempt.candidates.is_floating_point(), f"{attempt} returned {attempt.candidates.dtype}.")


def within_eps(trial: Trial) -> None:
    for attempt in _fixed_budget(trial):
        farthest = float(distance(attempt.candidates, attempt.points.x, attempt.norm).max())
        rounding = 1e-5 * attempt.eps + 4e-7 * float(length(attempt.points.x, attempt.norm).max())
        require(farthest <= attempt.eps + rounding, f"{attempt} moved a point by {farthest:.6g}. Use sepbench.shrink.")


def within_box(trial: Trial) -> None:
    box = trial.ground.task.box
    if box is None:
        raise NotApplicable("the dataset has no box")
    for attempt in _fixed_budget(trial):
        inside = attempt.candidates.clamp(*limits(attempt.points.x, box)) == attempt.candidates
        require(inside.all(), f"{attempt} left the box of valid inputs. Use sepbench.shrink.")


def _fixed_budget(trial: Trial) -> list[Attempt]:
    fixed = [attempt for attempt in _first_attempts(trial) if not attempt.step.minimal]
    if not fixed:
        raise NotApplicable("its candidates may lie anywhere: the harness measures them")
    return fixed


def query_budget(trial: Trial) -> None:
    for attempt in _first_attempts(trial):
        budget = attempt.step.budget
        require(not attempt.over_budget, f"{attempt} needed over {budget:g} queries a point. Watch target.remaining.")


def inputs_unchanged(trial: Trial) -> None:
    for attempt in _first_attempts(trial):
        require(not attempt.spoiled, f"{attempt} changed the points or the training data in place.")


def seeding(trial: Trial) -> None:
    for first, second in zip(_first_attempts(trial), attempts(trial), strict=True):
        require(
            torch.equal(first.candidates, second.candidates),
            f"{first} gave different candidates from one seed. Draw random numbers only from setting.generator.",
        )


def finds_errors(trial: Trial) -> None:
    def found(attempt: Attempt) -> bool:
        x, y = attempt.points.x, attempt.points.y
        # A little past each candidate too, as the harness tries: one on the very boundary may round either way.
        tries = torch.cat([attempt.candidates, x + 1.001 * (attempt.candidates - x)])
        valid = shrink(x, tries, attempt.eps, attempt.norm, trial.ground.task.box)
        return any((trial.ground.base(candidate) != y).any() for candidate in valid)

    require(any(map(found, _first_attempts(trial))), "it broke no point of an undefended model, at a generous ε.")


TESTS = (builds, shapes, within_eps, within_box, query_budget, inputs_unchanged, seeding, finds_errors)
