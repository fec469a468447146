"""Tables made up row by row, for testing reports without running anything."""

import math
from functools import cache

import pandas as pd
from scipy.stats import binomtest

from sepbench.results.tables import COLUMNS, Tables

_BLANKS = {str: "", float: math.nan, int: 0, bool: False, "Int64": None}
_JOB = {"dataset": "data", "model": "mlp", "adversary": "strong", "norm": "2", "eps": 0.1, "n": 200, "run": "r"}
_JOB |= {"verifier": "auto", "rejection": "error"}


@cache
def _interval(count, n):
    return binomtest(count, n).proportion_ci()


def _rate(name, count, n):
    if count is None:
        return {}
    low, high = _interval(count, n)
    return {name: count / n, f"{name}_low": low, f"{name}_high": high}


def job(defense, **fields):
    return _JOB | {"defense": defense, "label": defense} | fields


def result(defense, broken, unproven=None, **fields):
    """A row of results: `broken` and `unproven` count points, of 200."""
    row = job(defense, separation=0.01, query_us=1.5, classes=2, dimension=3, points_digest="points") | fields
    row.setdefault("constant_risk", 1 - 1 / row["classes"])
    status = "attack only" if unproven is None else "exact" if unproven == broken else "bracketed"
    rates = _rate("risk", 0, row["n"]) | _rate("adv_risk", broken, row["n"])
    derived = {"status": status, "record": f"{row['dataset']}/{defense}/{row['model']}/{row.get('seed', 0)}"}
    derived["proof"] = "" if unproven is None else "claimed: " * row.get("claimed", False) + defense
    return derived | rates | _rate("adv_risk_certified", unproven, row["n"]) | row


def scored(defense, lower, upper=None, radii=(0.1,), y=None, **fields):
    """Rows of results and of points, for points whose nearest errors lie from `lower` to `upper`."""
    upper = lower if upper is None else upper
    counts = [(sum(u <= eps for u in upper), sum(low <= eps for low in lower)) for eps in radii]
    fields |= _rate("risk", sum(u == 0 for u in upper), len(lower)) | {"n": len(lower)}
    rows = [result(defense, *count, eps=eps, **fields) for eps, count in zip(radii, counts, strict=True)]
    labels = y or [0] * len(lower)
    points = [
        rows[0] | {"point": i, "y": label, "clean": label if u else label + 1, "lower": low, "upper": u}
        for i, (low, u, label) in enumerate(zip(lower, upper, labels, strict=True))
    ]
    return rows, points


def joined(*jobs):
    """The tables of several `scored`."""
    return tables([row for rows, _ in jobs for row in rows], points=[point for _, own in jobs for point in own])


def losing(points, n=200):
    """Distances to the nearest error that are within ε = 0.1 at `points`, and beyond it elsewhere."""
    return [0.05 if i in points else 1.0 for i in range(n)]


def tables(results=(), attacks=(), skipped=(), runs=(), pictures=(), points=()):
    given = {"results": results, "attacks": attacks, "skipped": skipped, "runs": runs, "points": points}
    frames = {
        name: pd.DataFrame(
            [{column: row.get(column, _BLANKS[kind]) for column, kind in columns.items()} for row in given[name]],
            columns=list(columns),
        ).astype(columns)
        for name, columns in COLUMNS.items()
    }
    return Tables(**frames, pictures=tuple(pictures))


HOSTILE = [
    "<script>document.title='owned'</script><img src=x onerror=alert(1)>",
    'a|b \\| `c` **d** _e_ [f](g) ![h](i) ~~j~~ &amp; "k"',
    "$\\frac{$ 50% #1 {x} ^ ~",
    "[bold red]x[/nothing] :smile:",
    "=SUM(A1)",
    "../../outside",
    "# 1. é 日本",
    "NA",
]


def hostile_tables(names=HOSTILE):
    """Each name in every place where a user's text can appear."""
    everywhere = [{"dataset": name, "model": name} for name in names]
    return tables(
        [
            result(name, 5, 5, description=name, dataset_description=name, units=name, chosen=name, **where)
            for name, where in zip(names, everywhere, strict=True)
        ],
        [job(w["model"], attack=w["model"], reason=w["model"], access="black-box", **w) for w in everywhere],
        [job(w["model"], outcome="failed", reason=w["model"], **w) for w in everywhere],
        [{"run": "r", "command": name, "hardware": name, "version": "1"} for name in names],
    )
