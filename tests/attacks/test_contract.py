"""What every named attack promises: its budget, its norms, and results that do not depend on the batch."""

import math
from dataclasses import replace

import pytest
import torch

import sepbench
from support.arena import NORMS, Arena, WithLogits, at_distance, labels_of
from support.traps import trap

EVERY_NORM = (
    *("midpoints", "apgd", "min-norm", "square", "pgd", "fmn"),
    *("line-search", "random-search", "extraction", "hyperplane"),
)
SOME_NORMS = {
    "ddn": (2,),
    "carlini-wagner": (2,),
    "boundary": (2,),
    "ead": (1,),
    "deepfool": (2, math.inf),
    "hop-skip-jump": (2, math.inf),
}
CASES = [(name, norm) for name, norms in (dict.fromkeys(EVERY_NORM, NORMS) | SOME_NORMS).items() for norm in norms]


def arena(norm, d=5, step=0.0, seed=0, name=""):
    """The classifier gives only labels, except to the attack that needs scores."""
    task, hidden, _, typical = trap(d, norm, classes=3 if d > 1 else 2, points=24)
    classifier = replace(hidden, step=step * typical)
    task = replace(task, test=task.test[classifier(task.test.x) == task.test.y])
    if name == "square":
        classifier = WithLogits(classifier, classifier.scores)
    return Arena.of(task, classifier, hidden.module(), (typical / 2, 2 * typical), norm, seed)


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_any_budget_is_kept(name, norm):
    ring = arena(norm, name=name)
    for budget in (1, 2, 3, 9, 60):
        candidates, queries = ring.attack(f"{name}:budget={budget}", slice(1))
        assert queries <= budget
        assert candidates.dtype == torch.float32


@pytest.mark.parametrize("budget", [1500, 5000, 12_000])
def test_extraction_keeps_its_budget_while_it_learns_a_grid(budget):
    assert arena(1, step=0.5).attack(f"extraction:budget={budget}", slice(1))[1] <= budget


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_a_result_does_not_depend_on_the_batch(name, norm):
    ring = arena(norm, step=0.1, name=name)
    spec = name if name == "extraction" else f"{name}:budget=150"
    whole, part = ring.attack(spec)[0], ring.attack(spec, slice(3, 6))[0]
    torch.testing.assert_close(whole[:, 3:6], part, equal_nan=True, atol=1e-3, rtol=0)
    assert whole.isfinite().any()


@pytest.mark.parametrize(("name", "norm"), [case for case in CASES if case[1] != 2 or case[0] == "boundary"])
def test_one_feature_is_enough(name, norm):
    spec = name if name == "extraction" else f"{name}:budget=150"
    assert arena(norm, d=1, name=name).distances(spec).isfinite().any()


@pytest.mark.parametrize(("name", "norms"), SOME_NORMS.items())
def test_another_norm_is_not_applicable(name, norms):
    for norm in set(NORMS) - set(norms):
        with pytest.raises(sepbench.NotApplicable, match="only; use"):
            arena(norm).attack(name)


def test_missing_protocols_are_not_applicable():
    task, layer = at_distance(3, 0.2)
    blind = Arena.of(task, labels_of(layer), labels_of(layer), 0.3, 2)
    for spec, reason in [("white-box", "no `candidates`"), ("pgd", "neither"), ("fmn:gradients=base", "base model")]:
        with pytest.raises(sepbench.NotApplicable, match=reason):
            blind.attack(spec)
    with pytest.raises(sepbench.NotApplicable, match="the defense has no"):
        Arena.of(task, labels_of(layer), layer, 0.3, 2).attack("pgd:gradients=defense")


def test_gradients_come_from_where_they_are_asked_for():
    task, layer = at_distance(8, 0.2)
    misleading = Arena.of(task, WithLogits(labels_of(layer), lambda x: -layer(x)), layer, 0.3, 2)
    assert misleading.distances("pgd:budget=20,gradients=base").isfinite().all()
    assert misleading.distances("pgd:budget=20,gradients=defense").isinf().all()
    assert misleading.distances("pgd:budget=20").isinf().all()
    assert misleading.distances("apgd").isfinite().all()


def test_white_box_passes_on_the_defenses_own_candidates():
    task, layer = at_distance(3, 0.2)

    class Mirrored(WithLogits):
        def candidates(self, x, y, threat):
            return torch.stack([-x * threat.reach, x])

    candidates, queries = Arena.of(task, Mirrored(labels_of(layer), layer), layer, 2.0, 2).attack("white-box:budget=1")
    torch.testing.assert_close(candidates, -2 * task.test.x[None], rtol=1e-3, atol=0)
    assert queries == 0


@pytest.mark.parametrize("norm", NORMS)
def test_midpoints_leave_no_conflict_among_survivors(norm):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(400, 2, generator=generator), torch.arange(400) % 3
    sites = x[:300]

    def nearest(z):
        return y[torch.cdist(z.double(), sites.double()).argmin(1)]

    task = sepbench.Task.from_arrays(x[300:], y[300:], sites, y[:300])
    survivors = task.test[Arena.of(task, nearest, nearest, 0.02, norm).distances("midpoints") > 0.02]
    apart = torch.cdist(survivors.x.double(), survivors.x.double(), p=norm)
    assert 30 < len(survivors) < 270
    assert apart[survivors.y[:, None] != survivors.y].min() > 0.04
