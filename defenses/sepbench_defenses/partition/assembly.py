"""Puts a random partition and a scheme together, whichever they are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import isqrt
from typing import Literal

import numpy as np
import torch

import sepbench
from sepbench_defenses.constancy import Constancy, constancy_of
from sepbench_defenses.objective import Objective, require_data
from sepbench_defenses.partition.arrays import Floats, Ints
from sepbench_defenses.partition.classifier import Family, PartitionSmoothing, Recipe, Voters
from sepbench_defenses.partition.criteria import certified_risk, oblivious_risk
from sepbench_defenses.partition.frame import Frame
from sepbench_defenses.partition.tuning import Trials, choose_diameter, descend
from sepbench_defenses.partition.votes import Ballot

_TUNING_WORK = 2 * 10**10
"""Tuning begins with so few unlabeled points that their number squared, times the dimension, stays below this."""
_DESCENT_WORK = 2 * 10**11
"""The same for its second look."""
_PROOF_WORK = 1e7
"""For a proof on the base model, at one point and one ε, in the verifiers' unit."""


@dataclass(frozen=True)
class Options:
    """The parameters that all partition defenses share."""

    scheme: Literal["A", "B"]
    diameter: float | Literal["auto"]
    project: int | None
    votes: int | Literal["auto"]
    unlabeled: int | None
    fallback: bool
    shared_seats: bool = False


@dataclass(frozen=True)
class Electorate:
    """What a scheme needs before there is a partition, with the `seed` of the defense's own draw."""

    frame: Frame
    voters: Voters
    seed: int
    chosen: Mapping[str, float | int | str]


def gather(setting: sepbench.Setting, options: Options) -> Electorate:
    """Draw the unlabeled sample, and for Scheme A have the base model label it."""
    require_data(len(setting.unlabeled), "unlabeled")
    shuffle, seed = (sepbench.draw_seed(setting.generator) for _ in range(2))
    rows = np.random.default_rng(shuffle).permutation(len(setting.unlabeled))[: options.unlabeled]
    sample = setting.unlabeled[torch.from_numpy(rows).to(setting.device)]
    frame = Frame(setting.dimension)
    if options.project is not None:
        frame = Frame.principal(sample.cpu().numpy(), options.project)

    def ask(z: Floats) -> Ints:
        return setting.base(torch.from_numpy(frame.lift(z).astype(np.float32)).to(setting.device)).cpu().numpy()

    # The union bound is over the cells that hold data; a draw that is thrown away at once needs none.
    cells = 1 if setting.threat.oblivious else len(rows)
    voters = Voters(
        frame.coordinates(sample.cpu().numpy()),
        setting.base(sample).cpu().numpy() if options.scheme == "A" else None,
        ask if options.scheme == "B" or options.fallback else None,
        Ballot.hoeffding(cells, setting.classes)
        if options.votes == "auto"
        else Ballot(options.votes, options.votes, setting.classes),
        options.shared_seats,
    )
    return Electorate(frame, voters, seed, {"votes": voters.ballot.votes} if options.votes == "auto" else {})


def assemble(
    setting: sepbench.Setting,
    options: Options,
    family_for: Callable[[float, Floats], Family],
    p: float,
    chosen: Mapping[str, float | int | str],
    electorate: Electorate | None = None,
) -> PartitionSmoothing:
    """A cold classifier. `family_for(diameter, unlabeled points)` is the random partition, with cells in ℓp."""
    electorate = electorate or gather(setting, options)
    frame, voters, seed = electorate.frame, electorate.voters, electorate.seed

    @lru_cache(maxsize=8)
    def recipe(diameter: float, size: int) -> Recipe:
        fewer = replace(
            voters, points=voters.points[:size], labels=voters.labels if voters.labels is None else voters.labels[:size]
        )
        return Recipe(frame, family_for(diameter, fewer.points), fewer, setting.box)

    def constancy() -> Constancy | None:
        """Every cell must have voters, and they must ask the very model that is read. The search runs on the CPU."""
        if voters.ask is None or setting.base.adapted.original or setting.device.type != "cpu":
            return None
        return constancy_of(setting.base, setting.unlabeled, setting.box, _PROOF_WORK)

    chosen = {**chosen, **electorate.chosen}
    diameter = options.diameter
    if diameter == "auto":
        chosen["diameter"] = diameter = _tuned(setting, recipe, electorate, p)
    scores = setting.base.logits
    logits = None if scores is None else lambda x: scores(x.to(setting.device)).cpu()
    final = replace(recipe(diameter, len(voters.points)), chosen=chosen, constancy=constancy, logits=logits)
    return PartitionSmoothing(final, seed)


def _tuned(
    setting: sepbench.Setting, recipe: Callable[[float, int], Recipe], electorate: Electorate, p: float
) -> float:
    """The diameter for `auto`. `recipe(diameter, size)` uses the first `size` unlabeled points."""
    points, seed, objective = electorate.voters.points, electorate.seed, Objective.of(setting, "diameter")
    laps = oblivious_risk(setting, objective, seed) if setting.threat.oblivious else certified_risk(setting, objective)

    def trials(size: int) -> Trials:
        drawn = lru_cache(maxsize=1)(lambda diameter: PartitionSmoothing(recipe(diameter, size), seed))
        return Trials(
            lambda diameter: laps(drawn(diameter)), lambda diameter: drawn(diameter).deserts(objective.points.x)
        )

    few, many = (min(len(points), isqrt(work // points.shape[1])) for work in (_TUNING_WORK, _DESCENT_WORK))
    diameter, clear, effort = choose_diameter(trials(few), points, p, objective)
    # More data makes cells costlier still. An oblivious trial's effort only counts its laps.
    costly = effort > 1 and not setting.threat.oblivious
    return diameter if clear or costly or few == many else descend(trials(many), diameter, objective)
