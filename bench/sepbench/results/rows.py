"""Turns a record's per-point outcomes into table rows. No rate is stored: each is derived here."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from sepbench.results.record import Record

Row = dict[str, Any]

ABOUT_THE_ATTACK = ("zero-gradients", "black-box-beats-white-box", "unbounded-attack-fails", "witness-lost")
"""Flags that doubt the attack's strength. They do not apply where a certificate meets the attack."""


def clopper_pearson(count: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """The exact two-sided interval for a binomial share."""
    tail = (1 - confidence) / 2
    low = float(betaincinv(count, n - count + 1, tail)) if count else 0.0
    high = float(betaincinv(count + 1, n - count, 1 - tail)) if count < n else 1.0
    return low, high


def witnesses_at(record: Record, level: int) -> NDArray[np.bool_]:
    """Which witnesses count at the ε numbered `level`.

    A strong adversary's witness counts at every larger ε. An oblivious one's does not: pooling them would
    give it more than its k queries.
    """
    levels = record.arrays["witness_level"]
    counts: NDArray[np.bool_] = levels == level if record.header.job.identity.oblivious else levels <= level
    return counts


def broken_at(record: Record, level: int) -> NDArray[np.bool_]:
    """(n,) points that are misclassified or have a witness."""
    broken: NDArray[np.bool_] = record.arrays["clean"] != record.arrays["y"]
    broken[record.arrays["witness_point"][witnesses_at(record, level)]] = True
    return broken


def result_rows(record: Record) -> Iterator[Row]:
    header, arrays = record.header, record.arrays
    score, about = header.score, header.about
    if score is None or about is None:
        return
    n = len(arrays["y"])
    shared = {
        **header.job.identity.model_dump(),
        **about.model_dump(exclude={"facts"}),
        **score.timing.model_dump(),
        **_rate("risk", int((arrays["clean"] != arrays["y"]).sum()), n),
        "n": n,
        "fit_s": score.fit_s,
        "train_s": header.train_s,
        "chosen": score.chosen,
        "statistics": score.statistics,
        "alpha": math.nan if score.alpha is None else score.alpha,
        "abstained": float((arrays["clean"] < 0).mean()),
        "base_risk": float((arrays["base"] != arrays["y"]).mean()),
        "constant_risk": (n - int(np.bincount(arrays["y"]).max())) / n,
        "attack_s": sum(step.seconds for step in score.steps),
        "attack_queries": sum(step.queries for step in score.steps) / n,
        "record": header.job.slot,
        "run": header.origin.run,
    }
    for index, (eps, level) in enumerate(zip(header.job.eps, score.levels, strict=True)):
        lost = int(broken_at(record, index).sum()) + level.implied
        unproven = int((~arrays["certified"][index]).sum()) if "certified" in arrays else None
        status = "attack only" if unproven is None else "exact" if unproven == lost else "bracketed"
        yield {
            **shared,
            **_rate("adv_risk", lost, n),
            **_rate("adv_risk_certified", unproven, n),
            "eps": eps,
            "separation": level.separation,
            "separation_upper": level.separation_upper,
            "separation_closed_form": math.nan if level.closed_form is None else level.closed_form,
            "ratio": lost / n / level.separation if level.separation else math.nan,
            "excess": lost / n - level.separation,
            "implied": level.implied,
            "padded": float((arrays["padding"] > eps).mean()) if "padding" in arrays else math.nan,
            "status": status,
            "flags": ";".join(flag for flag in score.flags if status != "exact" or flag not in ABOUT_THE_ATTACK),
        }


def attack_rows(record: Record) -> Iterator[Row]:
    job, score = record.header.job, record.header.score
    if score is None:
        return
    for index, eps in enumerate(job.eps):
        finders = record.arrays["witness_step"][witnesses_at(record, index)]
        for number, step in enumerate(score.steps):
            yield {
                **job.identity.model_dump(),
                **step.model_dump(exclude={"name", "alone"}),
                "eps": eps,
                "attack": step.name,
                "n": len(record.arrays["y"]),
                "first": int((finders == number).sum()),
                "sample": score.sample,
                "alone": step.alone[index],
                "together": score.together[index],
                "record": job.slot,
            }


def _rate(name: str, count: int | None, n: int) -> Row:
    values = (math.nan,) * 3 if count is None else (count / n, *clopper_pearson(count, n))
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
