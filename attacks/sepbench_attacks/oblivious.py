"""The oblivious adversary of Appendix E: it knows the base model and the algorithm, but not the random bits.

It rehearses candidates on draws of its own. Play ends at the first wrong answer, so all that a block can teach
is that every answer so far was right. Each query is therefore the candidate that wins most often on the
rehearsed draws which would have given those same answers.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor

import sepbench
from sepbench import (
    Classifier,
    Count,
    Method,
    NotApplicable,
    Oblivious,
    Player,
    Query,
    Setting,
    Target,
    Threat,
)
from sepbench_attacks import line_search, random_search, strong
from sepbench_attacks.foolbox import gradient
from sepbench_attacks.plan import Budget, by_dimension
from sepbench_attacks.probe import Probe, found, pick

Draw: TypeAlias = Callable[[torch.Generator], Target]
_SCREENING, _LIKELIEST = 3, 6
"""The first draws try the likeliest candidates. Rehearsal goes on only where it can then change the choice."""
_MAX_CANDIDATES = 32
_CHECKS = 20
"""The most candidates of one step that are tried on a defense without randomness."""


@sepbench.attack("oblivious", oblivious=True)
def oblivious(setting: Setting, *, k: Count = 1, budget: Budget = "auto") -> Oblivious:
    """Tunes its queries on draws of its own, then gets k of them against a secret draw of the defense.

    `budget` is in rehearsal queries per point and ε.
    """
    if setting.threat.rules.own_boxes:
        raise NotApplicable("it does not know a box for each point")
    seed = sepbench.seed_of(setting.generator.initial_seed(), "oblivious")
    count = min(_MAX_CANDIDATES, 6 + 2 * k)
    queries = 22 + (count + 1) * by_dimension(setting, 16, 12, 6) if budget == "auto" else budget

    def prepare(draw: Draw, x: Tensor, y: Tensor, eps: float) -> Player:
        alone = replace(setting, threat=Threat(setting.threat.norm, (eps,), rules=setting.threat.rules))
        one, two = (draw(sepbench.generator_for(seed, "copy", number)) for number in range(2))
        probe = Probe(one, alone, alone.moves(x), y, queries, seed)
        if one.classifier is two.classifier or one.sampled:
            steps = [step for step in strong.strong(alone, effort=0.5).steps if isinstance(step, Method)]
            ranked = _witnesses(probe, steps if budget == "auto" else _affordable(steps, queries), eps)[None]
        else:
            candidates = _candidates(probe, count, eps)
            ranked = _cover(probe, candidates, _rehearse(probe, draw, candidates), min(k, count))
        offsets = eps * random_search.scatter(k - len(ranked), x.shape[1], probe.norm, probe.generator("rest"))

        def play(point: int, secret: Classifier) -> None:
            secret(ranked[:, point])
            if len(offsets):
                secret(
                    probe[point : point + 1].within(x[point] + offsets.to(x.device)[:, None] * probe.unit[point], eps)[
                        :, 0
                    ]
                )

        return play

    return Oblivious(k, prepare)


def _affordable(steps: Iterable[Method], budget: float) -> Iterator[Method]:
    """The steps that fit in `budget` together, with the queries that check their candidates."""
    for step in steps:
        cost = step.budget + _CHECKS
        if cost <= budget:
            budget -= cost
            yield step


def _proposals(probe: Probe, step: Method, eps: float) -> Tensor:
    """(k, n, d) within ε: a step's candidates, those of a minimal one at full length first."""
    unknown = probe.x.new_full((len(probe),), torch.inf, dtype=torch.float64)
    query = Query(
        probe.x,
        probe.y,
        probe.norm,
        probe.setting.box,
        0 / unknown,
        unknown,
        (eps,),
        step.budget,
        rules=probe.moves.rules,
    )
    proposed = step.stage(probe.target, query).candidates
    z = (probe.x if proposed is None else proposed).detach().reshape(-1, *probe.x.shape)
    z = z.where(found(z)[..., None], probe.x)
    if step.minimal:
        stretch = eps / probe.distance(z).clamp(min=1e-30)
        z = torch.cat([probe.x + (z.double() - probe.x) * stretch[..., None], z])
    return probe.within(z, eps)


def _witnesses(probe: Probe, steps: Iterable[Method], eps: float) -> Tensor:
    """(n, d): errors of a defense whose every draw is the same, or the point itself where none was found."""
    best = probe.nothing()
    for step in steps:
        rows = ~found(best)
        if rows.any():
            with suppress(NotApplicable):
                best[rows] = probe[rows].first(_proposals(probe[rows], step, eps)[:_CHECKS])
    return best.where(found(best)[:, None], probe.x)


def _candidates(probe: Probe, count: int, eps: float) -> Tensor:
    """(count, n, d) at distance ε, likeliest first: against the base model, toward other classes, at random."""
    x = probe.x
    toward = line_search.destinations(probe, 8) - x
    # A point that is far from its own class may fall outside every cell, or into one without data.
    away = x - line_search.destinations(probe, 4, own=True)[1:].mean(0)
    directions = torch.stack([toward[:4].mean(0), toward[0], toward[4:].mean(0), away])
    aimed = probe.within(x + probe.steepest(directions / probe.unit.square(), eps), eps)
    with suppress(NotApplicable):
        step = gradient.pgd(probe.setting, budget=_descent_budget(probe))
        descent = _proposals(probe, step, eps)
        aimed = torch.cat([descent.where((descent != x).any(-1, keepdim=True), aimed[:1]), aimed])
    # Half of the others lean the likeliest way, and half go anywhere.
    offsets = eps * random_search.scatter(count, probe.dimension, probe.norm, probe.generator("offsets")).to(x.device)
    leaning = (torch.arange(count, device=x.device) % 2 == 0)[:, None, None]
    others = probe.steepest((offsets[:, None] + leaning * (aimed[0] - x) / probe.unit) / probe.unit, eps)
    return torch.cat([aimed, probe.within(x + others, eps)])[:count]


def _rehearse(probe: Probe, draw: Draw, candidates: Tensor) -> Tensor:
    """(draws, count, n): whether each candidate wins on each draw.

    A point is played only if the secret draw gets it right, so a draw that does not counts for nothing.
    """
    queries = torch.cat([probe.x[None], candidates])
    draws = max(0, probe.budget - _descent_budget(probe)) // len(queries)
    wins = torch.zeros(draws, *candidates.shape[:2], dtype=torch.bool, device=probe.x.device)
    rows = torch.arange(len(probe), device=probe.x.device)
    # Queries are spread over copies of a draw, as each one slows a lazy partition down, most of all in high dimension.
    most = by_dimension(probe.setting, 512, 128, 128)
    for turn in range(draws):
        if turn == _SCREENING:
            early = wins[:turn].sum(0).amax(0)
            rows = rows[(early > 0) & (early < turn)]
        asked = queries[: 1 + _LIKELIEST] if turn < _SCREENING else queries
        for part in rows.split(max(1, most // len(asked))) if len(rows) else ():
            wrong = draw(probe.generator("rehearsal", turn)).fooled(asked[:, part], probe.y[part])
            wins[turn, : len(asked) - 1, part] = wrong[1:] & ~wrong[0]
    return wins


def _cover(probe: Probe, candidates: Tensor, wins: Tensor, k: int) -> Tensor:
    """(k, n, d): the candidates in the order of play, each the best on the draws that survived those before it.

    The first candidate starts with a win to its name. Later ties go to the candidate farthest from those played.
    """
    count, device = len(candidates), candidates.device
    habit = wins.float().sum(0) / (len(wins) + 1)
    prior = 0.5 ** torch.arange(count, device=device)[:, None] * 1.1 + habit
    apart = torch.full_like(habit, torch.inf)
    played = []
    for _ in range(k):
        choice = (wins.sum(0) + prior).argmax(0)
        played.append(pick(candidates, choice))
        wins = wins & ~pick(wins.permute(1, 2, 0), choice).T[:, None]
        apart = torch.minimum(apart, sepbench.length(candidates - played[-1], 2))
        prior = apart / apart.amax(0).clamp(min=1e-30) * (0.5 + habit)
    return torch.stack(played)


def _descent_budget(probe: Probe) -> int:
    return max(1, min(22, probe.budget // 4))
