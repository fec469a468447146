import pytest
import torch

import sepbench
from support.line import across, breakable, line_task, plain, score, sign


def shifted(setting):
    """The threshold is uniform in (−0.5, 0.5). It offers no `redraw`, so the harness builds it again."""
    shift = torch.rand((), generator=setting.generator) - 0.5
    return lambda x: sign(x - shift)


@sepbench.attack("scripted", oblivious=True)
def scripted(setting):
    def prepare(draw, x, y, eps):
        moved = sepbench.shrink(x, across(setting)(None, x, y, eps), eps, 2, None)
        return lambda i, ask: ask(moved[i : i + 1])

    return sepbench.Oblivious(1, prepare)


@sepbench.attack("too-late", oblivious=True)
def too_late(setting):
    def prepare(draw, x, y, eps):
        far, near = (across(setting)(None, x, y, step) for step in (9, 0.99 * eps))
        return lambda i, ask: ask(torch.stack([far[i], x[i], near[i]]))

    return sepbench.Oblivious(2, prepare)


def test_each_point_meets_its_own_draw():
    task = line_task(2000)
    row = score(shifted, [scripted], task, eps=0.2, points=2000).iloc[0]
    margin = task.test.x[:, 0].abs()
    assert row.risk == pytest.approx(float((0.5 - margin).clamp(0, 1).mean()), abs=0.02)
    assert row.adv_risk == pytest.approx(float((0.7 - margin).clamp(0, 1).mean()), abs=0.025)
    assert (row.oblivious, row.status) == (True, "attack only")


def test_a_defense_without_randomness_has_nothing_to_hide():
    assert score(plain, [scripted], eps=0.2).adv_risk[0] == breakable(line_task(), 0.2)


def test_queries_beyond_eps_or_past_k_win_nothing():
    assert score(plain, [too_late], eps=0.2).adv_risk[0] == 0
