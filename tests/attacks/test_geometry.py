"""The optimisers behind the attacks, against brute force and general solvers."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import sepbench
from sepbench import steepest
from sepbench_attacks.extraction.attack import learn
from sepbench_attacks.extraction.grid import Grid
from sepbench_attacks.extraction.knapsack import steepest_on_grid
from sepbench_attacks.probe import Probe
from sepbench_verifiers.problems.norms import Norm
from support.arena import NORMS, Arena
from support.traps import greatest_gain, trap

BOX = sepbench.Box(0, 1)


def problems(count, d):
    generator = torch.Generator().manual_seed(d)
    x = (1.2 * torch.rand(count, d, generator=generator, dtype=torch.float64) - 0.1).clamp(0, 1)
    return x, torch.randn(count, d, generator=generator, dtype=torch.float64)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("eps", [0.1, 0.9, 5.0])
def test_the_steepest_move_in_a_box_is_exact(norm, eps):
    x, w = problems(30, 7)
    w[:, 0] = 0
    delta = steepest(x, w, eps, norm, BOX)
    room = torch.where(w > 0, 1 - x, x).clamp(max=eps)
    best = [greatest_gain(a.abs().numpy(), b.numpy(), eps, norm) for a, b in zip(w, room, strict=True)]
    assert (w * delta).sum(1).tolist() == pytest.approx(best, rel=1e-5)
    assert sepbench.length(delta, norm).max() <= eps * (1 + 1e-9)
    assert ((x + delta - 0.5).abs() <= 0.5 + 1e-12).all()


@pytest.mark.parametrize(("norm", "eps"), [(1, 0.3), (1, 1.0), (2, 0.2), (2, 0.6)])
def test_the_knapsack_is_within_a_percent_of_every_cell_tried(norm, eps):
    x, w = problems(200, 5)
    grid = Grid(*(torch.full((5,), value, dtype=torch.float64) for value in (0.125, 0.25, 1e-9)))
    centres = torch.tensor(list(itertools.product([0, 0.25, 0.5, 0.75, 1], repeat=5)), dtype=torch.float64)
    reached = sepbench.length(((centres - x[:, None]).abs() - 0.125).clamp(min=0), norm) < eps
    best = (w @ centres.T).masked_fill(~reached, -math.inf).amax(1) - (w * grid.snap(x)).sum(1)
    delta = steepest_on_grid(sepbench.Moves(x, Norm(norm), BOX), w, eps, grid)
    gain = (w * (grid.snap(x + delta) - grid.snap(x))).sum(1)
    assert sepbench.length(delta, norm).max() <= eps
    assert 0.99 * best.sum() <= gain.sum() <= best.sum() + 1e-9


def learnt(task, classifier):
    ring = Arena.of(task, classifier, classifier, 1.0, 2)
    target = sepbench.Target(classifier, ring.setting, task.test)
    return learn(Probe(target, ring.setting, ring.setting.moves(task.test.x), task.test.y, 0, seed=0), 100_000)


@pytest.mark.parametrize("step", [0.003, 0.1, 1.5])
def test_a_common_step_is_recovered(step):
    task, hidden, _, _ = trap(12, 2, offset=20)
    grid = learnt(task, replace(hidden, step=step)).grid
    assert grid.step.tolist() == pytest.approx([step] * 12, rel=1e-4)
    assert (grid.phase / step % 1).tolist() == pytest.approx([0.5] * 12, abs=0.02)


def test_a_step_and_a_phase_per_feature_are_recovered():
    task, hidden, _, _ = trap(8, 2)
    hidden = replace(hidden, w=torch.stack([torch.zeros(8), torch.linspace(1, 2, 8)]).double())
    step, phase = torch.linspace(0.1, 0.45, 8), torch.linspace(0, 0.07, 8)
    grid = learnt(task, lambda x: hidden(((x - phase) / step).floor() * step)).grid
    assert grid.step.tolist() == pytest.approx(step.tolist(), rel=1e-4)
    assert ((grid.phase - phase) / step + 0.5).remainder(1).tolist() == pytest.approx([0.5] * 8, abs=0.01)


def test_a_smooth_linear_model_is_copied_and_shows_no_grid():
    task, hidden, _, _ = trap(20, 2, classes=4, offset=-300, scale=7, points=2000)
    copy = learnt(task, hidden)
    assert copy.grid is None
    assert (copy.linear(task.test.x).argmax(1) == task.test.y).float().mean() > 0.998


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("eps", [0.0, 0.1, 0.9, 50.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
def test_no_valid_move_is_nearer_than_the_projection(norm, eps, dtype, tolerance):
    """A point p of a convex set is the projection of v exactly if it maximises (v − p)·δ over the set."""
    x, move = problems(200, 30)
    box = sepbench.Box([0] * 29 + [-math.inf], [1] * 29 + [math.inf], fixed=[3])
    below, above = (end - x for end in sepbench.limits(x, box))
    nearest = Norm(norm).project(move.to(dtype), below.to(dtype), above.to(dtype), eps).double()
    away = move - nearest
    assert (away * (steepest(x, away, eps, norm, box) - nearest)).sum(1).max() <= tolerance * (1 + eps)
    assert sepbench.length(nearest, norm).max() <= eps * (1 + 1e-6)
    assert ((below - 1e-6 <= nearest) & (nearest <= above + 1e-6)).all()
