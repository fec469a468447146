"""A leaderboard's per-point results, small enough to commit: three digits, no repeated columns, and compressed."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sepbench.reports.folders.csv_tables import read_table, write_table
from sepbench.reports.standings.outcomes import SLACK
from sepbench.results.tables import COLUMNS

FILE = "points.csv.gz"

_KEPT = {name: COLUMNS["points"][name] for name in ("record", "point", "index", "y", "clean", "lower", "upper")}
_DIGITS = 3
_EXACT_POWERS = 22
"""Of ten, in float64."""


def coarsened(points: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """`points` with each bracket rounded outwards, which keeps it true. Doing so twice changes nothing.

    A distance that would meet an ε of its job stays as it is, so each rate counts the same points as before.
    """
    grids, jobs = results.groupby("record")["eps"].unique(), points.groupby("record").indices
    ends = {}
    for name, direction in (("lower", -1), ("upper", 1)):
        exact = points[name].to_numpy()
        ends[name] = rounded = _rounded(exact, direction)
        least, most = np.minimum(exact, rounded) / (1 + 2 * SLACK), np.maximum(exact, rounded) * (1 + 2 * SLACK)
        for record, own in jobs.items():
            grid = np.asarray(grids.get(record, ()))[:, None]
            meets = ((least[own] <= grid) & (grid <= most[own])).any(0)
            rounded[own] = np.where(meets, exact[own], rounded[own])
    return points.assign(**ends)


def _rounded(values: NDArray[np.float64], direction: int) -> NDArray[np.float64]:
    usual = np.isfinite(values) & (values > 0)
    places = (_DIGITS - 1 - np.floor(np.log10(np.where(usual, values, 1)))).clip(0, _EXACT_POWERS)
    scale = 10.0**places
    nearest = np.round(values * scale)
    inwards = nearest / scale < values if direction > 0 else nearest / scale > values
    return np.where(usual, (nearest + direction * inwards) / scale, values)


def packed(points: pd.DataFrame) -> bytes:
    """It holds no date, so equal tables give equal files."""
    return gzip.compress(write_table(points, _KEPT), compresslevel=6, mtime=0)


def unpacked(path: Path, results: pd.DataFrame) -> pd.DataFrame:
    """With every column of a run's `points.csv`. Those that name the job come from `results`."""
    columns = COLUMNS["points"]
    jobs = results[["record", *(name for name in columns if name not in _KEPT)]].drop_duplicates("record")
    return read_table(path, _KEPT).merge(jobs, on="record")[list(columns)]
