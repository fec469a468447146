"""Random defenses, detectors and fixed features, against closed forms."""

import pytest
import torch
from scipy.stats import norm

import sepbench
from support.line import across, breakable, flags, idle, line_task, score, sign, sign_layer


def test_a_noisy_linear_model_has_its_mean_error():
    def noisy(setting):
        return lambda x: setting.base(x + 0.4 * torch.randn_like(x))

    task = line_task(n=60)
    rows = sepbench.benchmark(task, noisy, model=sign_layer(), eps=(0.001, 0.5))
    margin = task.test.x[:, 0].abs()
    assert list(rows.risk) == pytest.approx([norm.cdf(-margin / 0.4).mean()] * 2, abs=0.01)
    assert list(rows.adv_risk) == pytest.approx([norm.cdf((eps - margin) / 0.4).mean() for eps in rows.eps], abs=0.02)
    assert "undeclared-randomness" in rows["flags"][0] and (rows.adv_risk_low < rows.adv_risk).all()


def test_a_lucky_draw_is_no_witness():
    def flipping(setting):
        return lambda x: sign(x) ^ (torch.rand(len(x)) < 0.1)

    rows = score(flipping, ["random-search", across], line_task(gap=0.5), eps=0.1)
    assert rows.adv_risk[0] == pytest.approx(0.1, abs=0.01)


def detector(setting):
    return lambda x: sign(x).where(x[:, 0].abs() > 0.1, sepbench.ABSTAIN)


def test_a_rejected_attack_has_failed():
    task = line_task()
    rows = sepbench.benchmark(task, detector, model=sign_layer(), eps=(0.15, 0.5), rejection="allowed")
    assert list(rows.adv_risk) == [breakable(task, 0.1), breakable(task, 0.4)]
    assert set(rows.rejection) == {"allowed"} and rows.risk[0] == breakable(task, 0.1)


def test_a_detectors_floor_is_that_of_half_the_radius():
    allowed, error = score(detector, [idle], eps=0.4, rejection="allowed"), score(detector, [idle], eps=0.2)
    assert 0 < allowed.separation[0] == error.separation[0]
    assert 0 < allowed.separation_all[0] == error.separation_all[0]


def test_moving_a_fixed_feature_is_overstepping():
    rows = score(task=line_task(box=sepbench.Box(-1, 1, fixed=[0])))
    assert flags(rows) == {"overstep:across"}
    assert not rows.adv_risk.any() and not rows.separation.any()
