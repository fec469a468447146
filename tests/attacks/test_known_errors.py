import pytest

import sepbench


def test_it_finds_the_tiny_pocket_at_the_origin_of_the_hard_task():
    """The own model errs on the origin's ball of radius 0.01, which is within 1.02 of all of class +1."""
    task = sepbench.load_task("hard:d=100,n=100,unlabeled=10")
    for attack in ("known-errors", "strong"):
        rows = sepbench.benchmark(task, eps=[0.9, 1.02], attacks=attack)
        assert rows.adv_risk[0] == rows.risk[0] < 0.25
        assert rows.adv_risk[1] == float(task.test.y.double().mean())


@pytest.mark.parametrize("budget", [1, 9, 60])
def test_any_budget_is_kept(budget):
    rows = sepbench.benchmark("hard:d=20,n=20,unlabeled=10", eps=1.02, attacks=f"known-errors:budget={budget}")
    assert "over" not in rows["flags"][0] and 0 < rows.attack_queries[0] <= budget
