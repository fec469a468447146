import pytest

import sepbench


@pytest.mark.parametrize("check", sepbench.conformance_checks("prototypes:count=16"), ids=str)
def test_conformance(check):
    check()


def test_the_bracket_is_narrow():
    row = sepbench.benchmark("gaussians", "prototypes", model="linear", eps=0.3, points=200).iloc[0]
    assert row.separation <= row.adv_risk <= row.adv_risk_certified <= row.adv_risk + 0.05
