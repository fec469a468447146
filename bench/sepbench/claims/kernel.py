"""Appendix A and Remark 2: smoothing weighted by the data can multiply the risk by e^Θ(d)."""

import math
from collections.abc import Sequence

from sepbench.claims.evidence import Check, Estimate, Measurement, at_most, pick, quote, share
from sepbench.claims.experiment import Experiment, Panel, sized
from sepbench.contracts.task import Task
from sepbench.keeping.built import build
from sepbench.plugins.building import load_task

DIMENSIONS = (25, 50, 100, 200, 300, 400, 500)
COVERED = 50
"""Up to this dimension the unlabeled data reaches every ball of the support, as Scheme A needs."""
SCALES = 4
SIGMAS = (0.01, 0.1, 1, 10, 100, 1000, 10_000)
LEAST_RISK = 0.25
LEAST_GROWTH = 0.005

_BOUNDS = "claimed: kernel above, partitions below"
RATIO = Panel("The hard task, at σ = 10/d", "dimension d", "risk / R(f)", _BOUNDS, log_x=False, log_y=True)
SWEEP = Panel(f"{SCALES} scales, at d = 300", "kernel's σ", "risk", _BOUNDS)
KERNEL, ONE_SCALE = "kernel", "one scale: kernel"
CUBE, CARVING, NEGATIVE = "partition: cube B", "partition: ball-carving A", "f = −1 off the shell: cube B"
_CUBE = "cube:scheme=B,diameter=0.5"


def measure(effort: float) -> list[Measurement]:
    sizes = f"n={sized(3000, effort)},train=100,unlabeled={sized(20_000, effort)}"
    rows = []
    for d in DIMENSIONS:
        task = load_task(f"hard:d={d},{sizes}")
        base = task.facts["base_risk"]
        trials = [(KERNEL, task, f"kernel:sigma={10 / d}", LEAST_RISK / base), (CUBE, task, _CUBE, 2.0)]
        if d <= COVERED:
            trials.append((CARVING, task, "ball-carving:scheme=A,diameter=0.5", 2.0))
        trials.append((NEGATIVE, load_task(f"hard:d={d},off_support=negative,{sizes}"), _CUBE, math.nan))
        for series, data, spec, bound in trials:
            risk = _risk(data, spec)
            ratio = Estimate(risk.value / base, risk.low / base, risk.high / base)
            rows.append(Measurement(RATIO.title, series, d, ratio, bound))
    one, many = load_task(f"hard:d=300,{sizes}"), load_task(f"hard-multiscale:d=300,scales={SCALES},{sizes}")
    for sigma in SIGMAS:
        spec = f"kernel:sigma={sigma}"
        rows.append(Measurement(SWEEP.title, KERNEL, sigma, _risk(many, spec), LEAST_RISK / SCALES))
        rows.append(Measurement(SWEEP.title, ONE_SCALE, sigma, _risk(one, spec)))
    # The cube has no σ: one measurement is drawn across the sweep.
    cube, bound = _risk(many, _CUBE), 2 * many.facts["base_risk"]
    return rows + [Measurement(SWEEP.title, CUBE, sigma, cube, bound) for sigma in (SIGMAS[0], SIGMAS[-1])]


def _risk(task: Task, spec: str) -> Estimate:
    answers = build(task, spec).classifier(task.test.x)
    return share(int((answers != task.test.y).sum()), len(answers))


def judge(rows: Sequence[Measurement]) -> list[Check]:
    kernel = pick(rows, RATIO.title, KERNEL)
    first, last = kernel[0], kernel[-1]
    growth = math.log(last.estimate.low / first.estimate.high) / (last.x - first.x) if last.estimate.low else -math.inf
    rescued = min(pick(rows, SWEEP.title, ONE_SCALE), key=lambda row: row.estimate.value)
    return [
        _above(f"The kernel's risk is above {LEAST_RISK:.0%} at every d: the ratio exceeds {LEAST_RISK}/R(f).", kernel),
        Check(
            f"Its ratio to R(f) grows at least as e^({LEAST_GROWTH}·d); the construction aims at e^(0.01·d).",
            growth >= LEAST_GROWTH,
            f"At least e^({growth:.4f}·d), from {quote(first)} to {quote(last)}.",
        ),
        at_most("Partition smoothing stays within Lemma 5's 2·R(f).", pick(rows, series="partition")),
        _above(
            f"With {SCALES} scales, no σ brings the kernel's risk below 25% of one copy's mass.",
            pick(rows, SWEEP.title, KERNEL),
        ),
        Check("With one scale, the kernel's risk at its best σ.", None, f"{quote(rescued)}."),
        Check(
            "Scheme B's risk over R(f) when f answers −1 off the shell, which Lemma 5 does not cover.",
            None,
            f"{quote(pick(rows, RATIO.title, NEGATIVE)[-1])}.",
        ),
    ]


def _above(statement: str, rows: Sequence[Measurement]) -> Check:
    """A failure must be shown, so the whole interval has to clear the bound."""
    worst = min(rows, key=lambda row: row.estimate.low / row.theory)
    return Check(statement, worst.estimate.low > worst.theory, f"Closest: {quote(worst)}, against {worst.theory:.3g}.")


EXPERIMENT = Experiment(
    "kernel",
    "Appendix A: kernel smoothing multiplies the risk, while partition smoothing stays within Lemma 5",
    claim="On the hard distribution, smoothing with weights exp(−‖x − z‖²/σ) has a risk of at least 25%, which is "
    "e^Θ(d) times the base model's. Copies at several scales defeat every σ (Remark 2).",
    method="`hard` and `hard-multiscale` with their own model, whose R(f) is known exactly. "
    "The partitions have Δ = 0.5, where S(Δ) = 0. Scheme A, which Lemma 5 is about, runs where the unlabeled data "
    "covers the support. Beyond that only Scheme B can, and it rests on what f answers off the support. "
    "By default that is the nearer class; one series shows what becomes of Scheme B when it is not.",
    panels=(RATIO, SWEEP),
    measure=measure,
    judge=judge,
)
