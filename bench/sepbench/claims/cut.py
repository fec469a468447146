"""Lemma 3: how often a partition cuts a small ball."""

from collections.abc import Sequence
from dataclasses import replace

from sepbench.claims.draws import cube_cut, paddings
from sepbench.claims.evidence import Check, Measurement, at_most, equal, pick, quote, share_over_draws
from sepbench.claims.experiment import Experiment, Panel, sized
from sepbench.plugins.building import load_task

DIAMETER = 2.0
RADII = (0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
PANELS = {
    d: Panel(f"d = {d}", "radius / Δ, the paper's 1/β", "share of balls cut", "1 − (1 − 2√d/β)^d", log_y=True)
    for d in (2, 4, 8)
}
CUBE, CARVING = "cube", "ball-carving"


def measure(effort: float) -> list[Measurement]:
    rows = []
    for d, panel in PANELS.items():
        task = load_task(f"gaussians:d={d},unlabeled={sized(4000, effort)}")
        for name in (CUBE, CARVING):
            room = paddings(task, f"{name}:scheme=B,diameter={DIAMETER}", sized(400, effort), 25) / DIAMETER
            for radius in RADII:
                theory = {"theory": cube_cut(radius, d)} if name == CUBE else {}
                rows.append(Measurement(panel.title, name, radius, share_over_draws(room <= radius), **theory))
    return rows


def judge(rows: Sequence[Measurement]) -> list[Check]:
    bounded = [
        replace(row, theory=2 * d**1.5 * row.x) for d, panel in PANELS.items() for row in pick(rows, panel.title, CUBE)
    ]
    first = ((panel.title, pick(rows, panel.title, CARVING)[0], cube_cut(RADII[0], d)) for d, panel in PANELS.items())
    beside = (f"{title}: {quote(carving)}, cube {cube:.3g}" for title, carving, cube in first)
    return [
        equal("The cube's cut probability is the exact value in the lemma's proof.", pick(rows, series=CUBE)),
        at_most("It is at most 2·d^1.5/β.", bounded),
        Check("Ball carving at the smallest radius.", None, f"{'; '.join(beside)}."),
    ]


EXPERIMENT = Experiment(
    "cut",
    "Lemma 3: the cube's cut probability, with ball carving's beside it",
    claim="Randomly shifted cubes of diameter Δ cut a ball of radius Δ/β with probability at most 2·d^1.5/β.",
    method=f"Balls around points of `gaussians`, with Δ = {DIAMETER:g} and a fresh partition for every 25 points. For "
    "ball carving, a ball counts as cut once it meets the surface of its own carving ball or of an earlier one.",
    panels=tuple(PANELS.values()),
    measure=measure,
    judge=judge,
)
