"""The table of attacks as a leaderboard keeps it: summed over seeds and ε."""

import math

import pandas as pd

from sepbench.reports.standings.series import grouped

ALL_SEEDS = -1

ROW = (
    "dataset",
    "norm",
    "adversary",
    "adversary_params",
    "rejection",
    "threat",
    "defense",
    "params",
    "model",
    "verifier",
)
"""The columns that name a row over its seeds and ε."""
_IDENTITY = (*ROW, "attack")
_PER_EPS = ("n", "first", "sample", "alone", "together")
PER_JOB = ("tried", "queries", "seconds")


def totals(attacks: pd.DataFrame) -> pd.DataFrame:
    """`attacks` with one row per defense and attack: `seed` is −1 and `eps` empty. Summing twice changes nothing."""
    summed = []
    for rows in grouped(attacks.to_dict("records"), lambda row: tuple(row[name] for name in _IDENTITY)).values():
        jobs = {row["record"]: row for row in rows}.values()
        summed.append(
            rows[0]
            | {"seed": ALL_SEEDS, "eps": math.nan, "record": "", "reason": max(row["reason"] for row in rows)}
            | {name: sum(row[name] for row in rows) for name in _PER_EPS}
            | {name: sum(row[name] for row in jobs) for name in PER_JOB}
        )
    return pd.DataFrame(summed, columns=attacks.columns).astype(attacks.dtypes)
