"""Turns a record's per-point outcomes into table rows. No rate is stored: each is derived here."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from sepbench.results import flags
from sepbench.results.archive import Arrays
from sepbench.results.header import Score
from sepbench.results.record import Record

Row = dict[str, Any]


def clopper_pearson(count: float, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """The exact two-sided interval for a binomial share. A count may be a sum of mean errors."""
    tail = (1 - confidence) / 2
    low = float(betaincinv(count, n - count + 1, tail)) if count else 0.0
    high = float(betaincinv(count + 1, n - count, 1 - tail)) if count < n else 1.0
    return low, high


def witnesses_at(record: Record, level: int) -> NDArray[np.bool_]:
    """Which witnesses count at the ε numbered `level`.

    A strong adversary's witness counts at every larger ε. An oblivious one's does not: pooling them would
    give it more than its k queries. A random defense has an input of its own at each ε.
    """
    levels, score = record.arrays["witness_level"], record.header.score
    apart = record.header.job.identity.oblivious or (score and score.draws)
    counts: NDArray[np.bool_] = levels == level if apart else levels <= level
    return counts


def broken_at(record: Record, level: int) -> NDArray[np.bool_]:
    """(n,) points that are misclassified or have a witness."""
    return broken_in(record.arrays, level, oblivious=record.header.job.identity.oblivious)


def broken_in(arrays: Arrays, level: int, *, oblivious: bool = False) -> NDArray[np.bool_]:
    """As `broken_at`, from a record's arrays."""
    broken: NDArray[np.bool_] = (arrays["clean"] != arrays["y"]) & (arrays["upper"] == 0)
    levels = arrays["witness_level"]
    broken[arrays["witness_point"][levels == level if oblivious else levels <= level]] = True
    return broken


def certified_at(record: Record, level: int) -> NDArray[np.bool_] | None:
    """(n,) points proved safe, or None without a certificate."""
    certified = record.arrays.get("certified")
    return None if certified is None else certified[level] != 0


def _errors(record: Record, score: Score, level: int | None) -> float:
    """How many points are lost at `level`, or when clean. For a random defense that is an expectation."""
    if score.draws:
        return float(record.arrays["errors"][0 if level is None else level + 1].sum() / score.draws)
    if level is None:
        return int((record.arrays["clean"] != record.arrays["y"]).sum())
    return int(broken_at(record, level).sum()) + score.levels[level].implied


def proof_of(record: Record, score: Score) -> Row:
    """Who proved the certificate, and why the others could not."""
    names, claimed = [], score.claimed
    if "prover" in record.arrays:
        used = set(record.arrays["prover"].tolist())
        names = [step.name for number, step in enumerate(score.provers, len(score.steps)) if number in used]
        names = names or [step.name for step in score.provers if step.tried]
    notes = dict.fromkeys(step.reason.removeprefix("not applicable: ") for step in score.provers if step.reason)
    return {
        "proof": ("claimed: " if claimed else "") + "+".join(dict.fromkeys(names)),
        "claimed": claimed,
        "proof_note": "" if names else "; ".join(notes),
        "proof_s": sum(step.seconds for step in score.provers),
    }


def result_rows(record: Record) -> Iterator[Row]:
    header, arrays = record.header, record.arrays
    score, about = header.score, header.about
    if score is None or about is None:
        return
    n = len(arrays["y"])
    shared = {
        **header.job.identity.model_dump(),
        **about.model_dump(exclude={"facts", "class_names", "reading"}),
        **score.timing.model_dump(),
        **_rate("risk", _errors(record, score, None), n),
        **proof_of(record, score),
        "grid": "+".join(f"{eps!r}".removesuffix(".0").replace("e+", "e") for eps in header.job.eps),
        "draws": score.draws,
        "adversary_version": header.job.adversary_version,
        "curve": header.job.curve,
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
        lost, certified = _errors(record, score, index), certified_at(record, index)
        unproven = None if certified is None else int((~certified).sum())
        hidden = (arrays.get("abstention", np.full(n, np.inf)) <= eps) & ~broken_at(record, index)
        unresolved = float((hidden if certified is None else hidden & ~certified).mean())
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
            "separation_all": math.nan if level.separation_all is None else level.separation_all,
            "ratio_all": lost / n / level.separation_all if level.separation_all else math.nan,
            "n_all": level.n_all,
            "unresolved": unresolved,
            "excess": lost / n - level.separation,
            "implied": level.implied,
            "padded": float((arrays["padding"] > eps).mean()) if "padding" in arrays else math.nan,
            "replayed": _replayed(arrays, certified),
            "status": status,
            "flags": ";".join(flags.of_row(score.flags, score.alpha, exact=status == "exact", hidden=unresolved > 0)),
        }


def attack_rows(record: Record) -> Iterator[Row]:
    job, score = record.header.job, record.header.score
    if score is None:
        return
    for index, eps in enumerate(job.eps):
        finders = record.arrays["witness_step"][witnesses_at(record, index)]
        for number, step in enumerate((*score.steps, *score.provers)):
            if number >= len(score.steps) and number not in record.arrays["witness_step"]:
                continue
            yield {
                **job.identity.model_dump(),
                **step.model_dump(exclude={"name", "alone", "budget"}),
                "eps": eps,
                "attack": step.name,
                "n": len(record.arrays["y"]),
                "first": int((finders == number).sum()),
                "sample": score.sample,
                "alone": step.alone[index],
                "together": score.together[index],
                "record": job.slot,
            }


def point_columns(record: Record) -> Row:
    """A column for each field of `points.csv`."""
    arrays, job = record.arrays, record.header.job
    n = len(arrays["y"])
    return {
        **job.identity.model_dump(include={"dataset", "model", "defense", "label", "adversary", "norm", "seed"}),
        "threat": job.identity.threat,
        "point": np.arange(n),
        "index": arrays.get("index", np.full(n, np.nan)),
        "y": arrays["y"],
        "clean": arrays["clean"],
        "lower": arrays.get("radius", np.zeros(n)),
        "upper": arrays["upper"],
        "record": job.slot,
    }


def _replayed(arrays: Arrays, certified: NDArray[np.bool_] | None) -> float:
    """The share of the `certified` points whose certificate has a proof that replayed."""
    if certified is None or not certified.any() or "replayed" not in arrays:
        return math.nan
    return float(arrays["replayed"][certified].mean())


def _rate(name: str, count: float | None, n: int) -> Row:
    values = (math.nan,) * 3 if count is None else (count / n, *clopper_pearson(count, n))
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
