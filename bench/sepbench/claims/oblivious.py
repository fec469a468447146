"""Theorem 5 and Remark 4: how often a random partition separates two nearby points."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from scipy import special
from torch import Tensor

from sepbench.claims.draws import Draw, partitions
from sepbench.claims.evidence import Check, Measurement, at_most, equal, pick, rises, share, share_over_draws
from sepbench.claims.experiment import Experiment, Panel, sized
from sepbench.contracts.randomness import generator_for
from sepbench.plugins.building import load_task

DIMENSIONS = (2, 10, 100, 784)
STEPS = (0.01, 0.03, 0.1, 0.3)
"""Distances t, as t·√d/Δ."""
CONSTANT = 2.0
"""In the theorem's O(·). Balls t apart share all but (t/R)·√((d + 1)/2π) of their volume, which gives 1.96 or less."""
QUERIES = (1, 2, 4, 8, 16, 32)

LIPSCHITZ = Panel("Lipschitz partition", "t·√d / Δ", "share of pairs separated", "closed form", log_y=True)
CARVING = Panel("Ball carving", LIPSCHITZ.x, LIPSCHITZ.y, "2·t·√d / Δ", log_y=True)
REDRAWN = Panel("Redrawn every k queries", "k", "share of blocks that leave the cell", "union bound", log_y=True)
_LAZY = "lipschitz:scheme=B,diameter=1,construction=lazy"


def separation_probability(t: float, d: int) -> float:
    """For ℓ2 balls of diameter 1: one less the volume of two balls' intersection over that of their union."""
    overlap = float(special.betainc((d + 1) / 2, 0.5, 1 - t**2))
    return 1 - overlap / (2 - overlap)


def measure(effort: float) -> list[Measurement]:
    rows: list[Measurement] = []
    for d in DIMENSIONS:
        for step in STEPS:
            t = step / math.sqrt(d)
            apart = _leaves_cell(d, t, 1, sized(128, effort), 64)
            estimate = share(int(apart.sum()), len(apart))
            rows.append(Measurement(LIPSCHITZ.title, f"d = {d}", step, estimate, separation_probability(t, d)))
        rows += _carving(d, effort)
    for d in DIMENSIONS[::2]:
        t = STEPS[0] / math.sqrt(d)
        apart = _leaves_cell(d, t, QUERIES[-1], sized(1200, effort), 3)
        for k in QUERIES:
            estimate = share(int(apart[:, :k].any(1).sum()), len(apart))
            rows.append(Measurement(REDRAWN.title, f"d = {d}", k, estimate, k * separation_probability(t, d)))
    return rows


def _leaves_cell(d: int, t: float, k: int, count: int, sites: int) -> Tensor:
    """(count · sites, k): whether each query, t from a site, is in another cell. Queries come in opposite pairs.

    No ball reaches two sites, so the sites of one draw are independent trials.
    """
    task = load_task(f"gaussians:d={d},n=10,train=100,unlabeled=10")
    generator = generator_for("claims", "queries", d, k)
    x = torch.zeros(sites, 1, d, dtype=torch.float64)
    x[:, 0, 0] = 4 * torch.arange(sites)
    found = []
    for draw in partitions(task, _LAZY, count, str(t), k, lazy=True):
        ways = torch.nn.functional.normalize(torch.randn(sites, k, d, generator=generator), dim=2)
        ways[:, 1::2] = -ways[:, : k - 1 : 2]
        found.append(_separated(draw, x, x + t * ways))
    return torch.cat(found)


def _carving(d: int, effort: float) -> Iterator[Measurement]:
    """On one Gaussian cloud, with pairs along its radius, where the centres' density changes fastest."""
    size, count = sized(1000, effort), sized(600, effort)
    task = load_task(f"gaussians:d={d},mean=1e-9,sigma={1 / math.sqrt(d)},n=10,train=100,unlabeled={size}")
    diameter = 3.0  # Points are about √2 apart, which is then within the range of the carving radius.
    lengths = torch.tensor(STEPS)[:, None] * diameter / math.sqrt(d)
    generator = generator_for("claims", "pairs", d)
    found = []
    for draw in partitions(task, f"ball-carving:scheme=B,diameter={diameter}", count):
        x = task.unlabeled[torch.randint(size, (20,), generator=generator), None]
        found.append(_separated(draw, x, x - lengths * torch.nn.functional.normalize(x, dim=2)))
    for step, apart in zip(STEPS, torch.stack(found).unbind(2), strict=True):
        yield Measurement(CARVING.title, f"d = {d}", step, share_over_draws(apart.numpy()), CONSTANT * step)


def _separated(draw: Draw, x: Tensor, queries: Tensor) -> Tensor:
    """(n, k): whether `queries` (n, k, d) are in other cells than `x` (n, 1, d)."""
    points = torch.cat([x, queries], 1).float()
    cells = draw.cells(points.flatten(0, 1)).view(points.shape[:2])
    return cells[:, 1:] != cells[:, :1]


def judge(rows: Sequence[Measurement]) -> list[Check]:
    lipschitz, redrawn = pick(rows, LIPSCHITZ.title), pick(rows, REDRAWN.title)
    highest = pick(redrawn, series=redrawn[-1].series)
    bounded = [replace(row, theory=CONSTANT * row.x) for row in lipschitz]
    slopes = (
        f"{row.series}: {row.estimate.value / row.x:.2f} ({row.estimate.low / row.x:.2f} to "
        f"{row.estimate.high / row.x:.2f})"
        for row in pick(rows, CARVING.title)
        if row.x == STEPS[1]
    )
    return [
        equal("The Lipschitz partition separates pairs as the closed form says.", lipschitz),
        at_most("That probability is at most 2·t·√d/Δ, in every dimension.", bounded),
        at_most("With k queries to a draw, the chance to leave the cell is at most k times as large.", redrawn),
        rises(f"That chance does grow with k ({highest[0].series}).", highest[0], highest[-1]),
        Check(
            f"Remark 4: ball carving's probability over t·√d/Δ, at {STEPS[1]}. It is conjectured to stay bounded.",
            None,
            f"{'; '.join(slopes)}.",
        ),
    ]


EXPERIMENT = Experiment(
    "oblivious",
    "Theorem 5: nearby points are rarely separated, and redrawing less often has a price",
    claim="The Lipschitz partition separates points t apart with probability O(t·√d/Δ). If it is redrawn only every k "
    "queries, the guarantee weakens by a factor of k. Remark 4 asks whether ball carving does as well.",
    method="The lazy construction in ℓ2. The constant 2 is this project's own, from the closed form. Ball carving is "
    "measured on one Gaussian cloud, with pairs along its radius and a net of at most 1,000 centres. Remark 4 is about "
    "all data and nets of any size, so that panel decides nothing. On the right, k queries at "
    f"t·√d/Δ = {STEPS[0]} go in random, pairwise opposite directions. Answers cannot guide them: all are the same "
    "until one query has left the cell.",
    panels=(LIPSCHITZ, CARVING, REDRAWN),
    measure=measure,
    judge=judge,
)
