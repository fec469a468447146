"""The oblivious adversary, against defenses whose randomness has a closed form."""

import math

import pytest
import torch

import sepbench
from support.arena import at_distance, labels_of, registry
from support.traps import trap


def play(task, defense, base, eps, attack, norm=2):
    return sepbench.benchmark(task, defense, model=base, eps=eps, norm=norm, attacks=[attack], registry=registry())


def test_one_query_against_a_randomly_shifted_plane_wins_as_often_as_it_can():
    """The plane moves by U(−0.2, 0.2) and points are 0.2 from its mean, so a move of 0.1 wins a quarter of games."""
    task, layer = at_distance(10, 0.2, points=500)

    def shifted(setting):
        shift = 0.4 * torch.rand((), generator=setting.generator) - 0.2
        return lambda x: (layer(x)[:, 1] > shift).long()

    rows = play(task, shifted, labels_of(layer), 0.1, "oblivious")
    aided = play(task, shifted, layer, 0.1, "oblivious")
    assert aided.adv_risk[0] == pytest.approx(0.25, abs=0.05)
    assert 0.1 < rows.adv_risk[0] <= aided.adv_risk[0] + 0.01


def test_more_queries_buy_more():
    """Each draw errs beyond a random line 0.7 from the origin: one query on the unit circle meets a quarter."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(240) % 2
    x = 1e-3 * torch.randn(240, 2, generator=generator) + 100 * y[:, None]
    task = sepbench.Task.from_arrays(x[200:], y[200:], x[:200], y[:200])

    def base(z):
        return (z[:, 0] > 50).long()

    def tilted(setting):
        normal = torch.nn.functional.normalize(torch.randn(2, generator=setting.generator), dim=0)
        return lambda z: base(z) ^ ((z - 100 * base(z)[:, None]) @ normal > 0.7)

    one, two, many = (play(task, tilted, base, 1.0, f"oblivious:k={k}").adv_risk[0] for k in (1, 2, 8))
    best = math.acos(0.7) / math.pi
    assert one == pytest.approx(best, abs=0.08)
    assert two == pytest.approx(2 * best, abs=0.12)
    assert many > 0.95


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_without_randomness_it_is_as_good_as_the_strong_adversary(norm):
    task, hidden, other, typical = trap(16, norm, points=100)
    rows = play(task, lambda setting: hidden, other.module(), typical, "oblivious", norm)
    true = hidden.breakable(task.test.x, task.test.y, typical, norm).double().mean()
    assert rows.adv_risk[0] == pytest.approx(float(true), abs=0.011)


@pytest.mark.parametrize("budget", [1, 30, 200])
@pytest.mark.parametrize("random", [False, True])
def test_rehearsal_keeps_its_budget(budget, random):
    task, layer = at_distance(4, 0.2)
    setting = sepbench.Setting.of(task, sepbench.Model(layer, 2), sepbench.Threat(2, (0.3,), True), torch.Generator())
    fixed, targets = labels_of(layer), []

    def draw(generator):
        targets.append(sepbench.Target(labels_of(layer) if random else fixed, setting, task.test))
        return targets[-1]

    adversary = registry().bind("attack", f"oblivious:k=3,budget={budget}")(setting)
    player, asked = adversary.prepare(draw, task.test.x, task.test.y, 0.3), []
    player(5, asked.append)
    assert sum(target.queries for target in targets) <= budget * len(task.test)
    assert len(torch.cat(asked)) == 3
    assert sepbench.distance(torch.cat(asked), task.test.x[5], 2).max() <= 0.3
