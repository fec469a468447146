"""Remark 3: ball carving pays for the data's own dimension, and the cube for the ambient one."""

from collections.abc import Iterator, Sequence

import torch

from sepbench.claims.draws import cube_cut, paddings
from sepbench.claims.evidence import Check, Measurement, equal, level, pick, rises, share_over_draws
from sepbench.claims.experiment import Experiment, Panel, sized
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.task import Split, Task
from sepbench.plugins.building import load_task

RADIUS = 0.005
DIAMETER = 2.0
SPACE = 16
AMBIENT = Panel("Circles, in ever more dimensions", "ambient dimension", "share of balls cut", "Lemma 3", log_y=True)
OWN = Panel(f"Spheres, always in {SPACE} dimensions", "the spheres' own dimension", AMBIENT.y, "Lemma 3", False, True)
CUBE, CARVING = "cube", "ball-carving"


def measure(effort: float) -> list[Measurement]:
    sizes, count = f"n=10,train=100,unlabeled={sized(3000, effort)}", sized(300, effort)
    rows: list[Measurement] = []
    for d in (2, 4, 8, 16, 64, 256):
        rows += _cuts(AMBIENT, d, load_task(f"circles:d={d},{sizes}"), count)
    for own in (1, 2, 3, 4, 5):
        rows += _cuts(OWN, own, _turned(load_task(f"spheres:d={own + 1},{sizes}")), count)
    return rows


def _cuts(panel: Panel, x: int, task: Task, count: int) -> Iterator[Measurement]:
    for name in (CUBE, CARVING):
        cut = paddings(task, f"{name}:scheme=B,diameter={DIAMETER}", count, 25, x) <= RADIUS * DIAMETER
        theory = {"theory": cube_cut(RADIUS, task.dimension)} if name == CUBE else {}
        yield Measurement(panel.title, name, x, share_over_draws(cut), **theory)


def _turned(task: Task) -> Task:
    """The same points in a random subspace of `SPACE` dimensions."""
    axes = torch.linalg.qr(torch.randn(SPACE, task.dimension, generator=generator_for("claims", "turn"))).Q.T
    train, validation, test = (Split(split.x @ axes, split.y) for split in (task.train, task.validation, task.test))
    return Task(train, validation, test, task.unlabeled @ axes, task.class_names)


def judge(rows: Sequence[Measurement]) -> list[Check]:
    cube, carving = pick(rows, AMBIENT.title, CUBE), pick(rows, OWN.title, CARVING)
    return [
        level("Ball carving is unmoved by the ambient dimension.", pick(rows, AMBIENT.title, CARVING)),
        rises("It cuts more as the data's own dimension grows.", carving[0], carving[-1]),
        rises("The cube cuts more as the ambient dimension grows.", cube[0], cube[-1]),
        equal("It follows Lemma 3 in the ambient dimension, whatever the data's own.", pick(rows, series=CUBE)),
    ]


EXPERIMENT = Experiment(
    "dimension",
    "Remark 3: ball carving follows the data's own dimension, and the cube the ambient one",
    claim="On data of low intrinsic dimension, ball carving's guarantee improves without being told that dimension.",
    method=f"The share of balls of radius {RADIUS}·Δ around data points that a partition with Δ = {DIAMETER:g} cuts. "
    "This is the δ of Lemma 6, the only term of that bound in which the partitions differ.",
    panels=(AMBIENT, OWN),
    measure=measure,
    judge=judge,
)
