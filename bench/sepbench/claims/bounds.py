"""Lemmas 5 and 6: the risk and the adversarial risk of partition smoothing, against their bounds."""

from collections.abc import Iterator, Sequence

import numpy as np

from sepbench.claims.draws import draws_of
from sepbench.claims.evidence import Check, Measurement, at_most, pick, quote, share_over_draws
from sepbench.claims.experiment import Experiment, Panel, sized
from sepbench.contracts.geometry import Threat
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task
from sepbench.keeping.built import build
from sepbench.plugins.building import load_task

EPS = 0.01
DIAMETERS = (0.1, 0.2, 0.4, 0.8, 1.6)
POINTS = 200
TASKS = ("gaussians", "circles")
PARTITIONS = ("cube", "ball-carving", "lipschitz")
RISK, ADVERSARIAL = "Lemma 5", "Lemma 6"
PANELS = tuple(
    Panel(f"{lemma} on {name}", "cell diameter Δ", quantity, bound, log_y=True)
    for name in TASKS
    for lemma, quantity, bound in (
        (RISK, "risk", "2·S(Δ) + 2·R(f)"),
        (ADVERSARIAL, "adversarial risk, certified", "2·S(Δ) + 2·R(f) + δ"),
    )
)


def measure(effort: float) -> list[Measurement]:
    rows: list[Measurement] = []
    count = sized(60, effort)
    for name in TASKS:
        task = load_task(
            f"{name}:n={count * POINTS},train={max(40, sized(4000, effort))},unlabeled={sized(20_000, effort)}"
        )
        base = build(task, model="brittle").setting.base
        for partition in PARTITIONS:
            for diameter in DIAMETERS:
                rows += _measure(name, task, base, partition, diameter, count)
    return rows


def _measure(name: str, task: Task, base: Model, partition: str, diameter: float, count: int) -> Iterator[Measurement]:
    """Every draw of the partition meets test points of its own."""
    assert task.closed_form is not None
    separation = task.closed_form(2.0, diameter / 2)
    assert separation is not None
    bound = 2 * separation + 2 * float((base(task.test.x) != task.test.y).double().mean())
    defense = build(task, f"{partition}:scheme=A,diameter={diameter}", model=base, eps=EPS).classifier
    wrong, unproven, cut = [], [], []
    for number, draw in enumerate(draws_of(defense, count, name, partition, str(diameter))):
        points = task.test[number * POINTS : (number + 1) * POINTS]
        certificate = draw.certify(points.x, points.y, Threat.of("2", EPS))
        assert certificate is not None
        wrong.append((draw(points.x) != points.y).numpy())
        unproven.append((certificate.radius < EPS).numpy())
        cut.append((draw.padding(points.x, 2.0) <= EPS).numpy())
    yield Measurement(f"{RISK} on {name}", partition, diameter, share_over_draws(wrong), bound)
    delta = float(np.mean(cut))
    yield Measurement(f"{ADVERSARIAL} on {name}", partition, diameter, share_over_draws(unproven), bound + delta)


def judge(rows: Sequence[Measurement]) -> list[Check]:
    tightest = min(pick(rows, ADVERSARIAL), key=lambda row: row.theory)
    return [
        at_most("Lemma 5: the risk is at most 2·S(Δ) + 2·R(f).", pick(rows, RISK)),
        at_most("Lemma 6: the adversarial risk is at most that plus δ.", pick(rows, ADVERSARIAL)),
        Check(
            "Lemma 6's bound says something: at some Δ it is below ½, the risk of a constant answer.",
            tightest.theory < 0.5,
            f"Least: {tightest.theory:.3g}, for {tightest.series} in “{tightest.panel}”; measured {quote(tightest)}.",
        ),
    ]


EXPERIMENT = Experiment(
    "bounds",
    "Lemmas 5 and 6: risk and adversarial risk stay within their bounds",
    claim="With cells of diameter Δ, the risk is at most 2·S(Δ) + 2·R(f). In expectation over the partition, the "
    "adversarial risk exceeds that by at most δ, the probability that an ε-ball is cut.",
    method=f"Scheme A on the `brittle` model, in the plane, at ε = {EPS} in ℓ2. The adversarial risk is the share of "
    "points without a certificate, which is never below the true one. R(f) and δ are measured on the same points. "
    "A cell without unlabeled data abstains and counts as an error, which the lemmas' exact vote never does.",
    panels=PANELS,
    measure=measure,
    judge=judge,
)
