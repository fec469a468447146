"""The comparison with AutoAttack counts only true errors, runs the peer once, and refuses bad input."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from sepbench.speed import attacks
from support.arena import at_distance
from support.command import sepbench


def test_both_sides_count_the_errors_within_eps_and_the_peer_runs_once(monkeypatch):
    task, layer = at_distance(4, 0.05, offset=0.5, points=4)
    x, y, runs = task.test.x, task.test.y, []
    across = layer.weight.detach()[1 - y]

    def evaluation(x, y):
        """The first point's example is an error within ε; the others are too far, or no errors."""
        runs.append(len(x))
        found = x + torch.tensor([[0.06], [0.2], [0.04], [0]]) * across
        return found, layer(found).argmax(1)

    peer = SimpleNamespace(logger=logging.getLogger("peer"), run_standard_evaluation=evaluation)
    monkeypatch.setitem(sys.modules, "pyautoattack", SimpleNamespace(AutoAttack=lambda *_, **__: peer))
    monkeypatch.setattr(attacks, "version", lambda name: "0")
    for _ in range(2):
        assert attacks.autoattack(layer, x, y, "2", 0.1)[1].tolist() == [True, False, False, False]
    assert not attacks.autoattack(layer, x, y, "2", 0.05)[1].any()
    assert runs == [4, 4]
    assert attacks.strong(layer, x, y, "2", 0.06)[1].all() and not attacks.strong(layer, x, y, "2", 0.04)[1].any()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--row", "maxpol"), "maxpool"),
        (("--row", "maxpool"), "--networks"),
        (("--networks", "."), "lacks"),
        (("--points", "x"), "points"),
    ],
)
def test_bad_input(flags, cause):
    outcome = sepbench("speed", "--only", "attacks", *flags)
    assert outcome.code == 2 and cause in outcome.err
