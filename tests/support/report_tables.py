"""Tables made up row by row, for testing reports without running anything."""

import math

import pandas as pd
from scipy.stats import binomtest

from sepbench.results.tables import COLUMNS, Tables

_BLANKS = {str: "", float: math.nan, int: 0, bool: False, "Int64": None}
_JOB = {"dataset": "data", "model": "mlp", "adversary": "strong", "norm": "2", "eps": 0.1, "n": 200, "run": "r"}
_JOB |= {"verifier": "auto", "rejection": "error"}


def _rate(name, count, n):
    if count is None:
        return {}
    low, high = binomtest(count, n).proportion_ci()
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
    return derived | rates | _rate("adv_risk_certified", unproven, row["n"]) | row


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
