"""Lemmas 1 and 7: the least adversarial risk of any classifier is S(2ε)."""

from collections.abc import Sequence

from sepbench.api.defenses import benchmark
from sepbench.claims.evidence import Check, Measurement, at_least, at_most, pick, share
from sepbench.claims.experiment import Experiment, Panel, sized
from sepbench.keeping.built import build
from sepbench.plugins.building import load_task

TRIALS = {
    "gaussians": ("undefended", "none", (0.1, 0.3, 0.5, 0.7, 0.9)),
    "circles": ("pruned-nn:eps={eps}", "white-box", (0.05, 0.1, 0.2, 0.3, 0.4)),
    "spheres": ("pruned-nn:eps={eps}", "white-box", (0.05, 0.1, 0.14, 0.16, 0.2)),
}
"""A defense, its attack, and the ε. The verifier finds a linear model's nearest errors by itself."""
PANELS = tuple(Panel(name, "ε", "adversarial risk", "S(2ε)", log_x=False) for name in TRIALS)
ATTACKED, CERTIFIED = "found by attack", "certified bound"


def measure(effort: float) -> list[Measurement]:
    rows, n = [], sized(4000, effort)
    for name, (defense, attack, budgets) in TRIALS.items():
        task = load_task(f"{name}:n={n},train={max(40, sized(3000, effort))},unlabeled=100")
        base = build(task, model="linear").setting.base
        for eps in budgets:
            table = benchmark(task, defense.format(eps=eps), eps=eps, model=base, attacks=attack, points=n)
            result = table.iloc[0]
            for series, rate in ((ATTACKED, result.adv_risk), (CERTIFIED, result.adv_risk_certified)):
                rows.append(Measurement(name, series, eps, share(round(rate * n), n), result.separation_closed_form))
    return rows


def judge(rows: Sequence[Measurement]) -> list[Check]:
    return [
        at_least("No classifier is found below S(2ε).", pick(rows, series=ATTACKED)),
        *(at_most(f"On {name}, one is certified to reach it.", pick(rows, name, CERTIFIED)) for name in TRIALS),
    ]


EXPERIMENT = Experiment(
    "floor",
    "Lemmas 1 and 7: the best classifier's adversarial risk is S(2ε)",
    claim="No classifier has an adversarial risk below S(2ε), and some classifier attains it, whether the task is "
    "separable (`spheres`) or not.",
    method="Three tasks in the plane, in ℓ2, on fresh test points, against the distribution's own S(2ε). On "
    "`gaussians` the classifier is a trained linear model. On the others it is `pruned-nn`, the construction in "
    "Lemma 7's proof applied to the training data. Its true adversarial risk lies between the two series.",
    panels=PANELS,
    measure=measure,
    judge=judge,
)
