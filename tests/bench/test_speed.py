"""The measurements compare like with like. How fast they run is for `sepbench speed` to say."""

import pytest

from sepbench.speed import peers
from sepbench.speed.measure import Comparison
from sepbench.speed.report import comparison_row
from support.command import sepbench


@pytest.mark.parametrize(
    "measure",
    [
        lambda: peers.separation("gaussians:n=400", eps=0.6),
        lambda: peers.lookup(unlabeled=5000, diameter=0.02, queries=300),
        lambda: peers.warm_cube(100),
        lambda: peers.adversary(points=20, peer_points=1),
    ],
    ids=["separation", "lookup", "warm-cube", "adversary"],
)
def test_both_sides_give_the_same_answer(measure):
    (comparison,) = measure()
    assert comparison.agrees, comparison.agreement


@pytest.mark.parametrize(
    ("peer_s", "agrees", "verdict"), [(20, True, "met"), (5, True, "missed"), (20, False, "missed")]
)
def test_a_target_needs_both_the_ratio_and_the_answer(peer_s, agrees, verdict):
    assert f"10×, {verdict}" in comparison_row(Comparison("work", "peer", 1, peer_s, 10, "", agrees))


def test_an_unknown_measurement():
    outcome = sepbench("speed", "--only", "lokup")
    assert outcome.code == 2 and "'lookup'" in outcome.err
