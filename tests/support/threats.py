"""A small credit table, and each point's distance to an error by brute force, written without sepbench's geometry."""

import itertools
import math

import numpy as np
import pandas as pd

COLUMNS = ["income", "age", "cards"]
UNIT = {"income": 0.5, "age": "10%", "cards": 2}
THREATS = {
    "integers": {},
    "unit": {"unit": UNIT},
    "one-way": {"increase": ["age"], "decrease": ["income", "cards"]},
    "target": {"target": 2},
    "boxes": {"box": "own"},
    "all": {"unit": UNIT, "increase": ["age"], "target": 2, "box": "own"},
}


def table(n, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {"income": rng.normal(0, 2.5, n), "age": rng.integers(8, 22, n), "cards": rng.integers(0, 9, n)}
    )
    score = 0.6 * rows.income + 0.45 * (rows.age - 15) + rng.normal(0, 0.3, n)
    return rows, np.where(rows.cards - score > 6, 2, score > 0).astype(int)


def arguments(name, rows):
    """Those of `evaluate`, with age and cards declared whole."""
    given = THREATS[name] | {"integers": ["age", "cards"]}
    if "box" in given:
        room = np.random.default_rng(0).uniform(0, 3, (2, *rows.shape))
        given["box"] = (rows - room[0], rows + room[1])
    return given


def units(given, row):
    sizes = [given.get("unit", {}).get(name, 1) for name in COLUMNS]
    return np.array(
        [float(s[:-1]) * abs(v) / 100 if isinstance(s, str) else s for s, v in zip(sizes, row, strict=True)]
    )


def room(given, row, number):
    """The least and greatest move of each column."""
    low, high = (np.asarray(end)[number] - row for end in given["box"]) if "box" in given else (-np.inf, np.inf)
    up, down = (np.isin(COLUMNS, given.get(way, [])) for way in ("increase", "decrease"))
    return np.where(up, 0, low), np.where(down, 0, high)


def nearest_errors(predict, rows, y, given, norm, reach, steps=201):
    """(n,): within `reach`, over all whole ages and cards and a grid of incomes. It errs upward by the grid's step."""
    found = np.full(len(y), math.inf)
    for number, (row, label) in enumerate(zip(rows.to_numpy(float), y, strict=True)):
        unit, (low, high) = units(given, row), room(given, row, number)
        low, high = np.maximum(low, -reach * unit), np.minimum(high, reach * unit)
        whole = [range(math.ceil(low[j]), math.floor(high[j]) + 1) for j in (1, 2)]
        moves = np.array([*itertools.product([0, *np.linspace(low[0], high[0], steps)], *whole)])
        answers = predict(pd.DataFrame(row + moves, columns=COLUMNS))
        lengths = np.linalg.norm(moves / unit, norm, axis=1)
        wrong = (answers != label) & ((answers == given.get("target", answers)) | (lengths == 0))
        found[number] = lengths[wrong].min(initial=math.inf)
    return found
