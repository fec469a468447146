"""A leaderboard's contests as the experiments of a suite, for a new defense to enter."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sepbench.contracts.errors import InputError
from sepbench.reports.folders.merging import open_folder
from sepbench.reports.standings.boards import Contest
from sepbench.reports.standings.contests import contests, is_strong
from sepbench.reports.standings.selecting import narrow
from sepbench.reports.standings.series import commonest_model

_FIXED = ("eps", "attack")
_SELECTING = ("dataset", "norm", "rejection")


def experiments_of(folder: Path, keys: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A suite's keys, but for `defense`, for each contest of the strong adversary.

    Of `keys`, the dataset, norm and rejection choose among the contests, and the others replace what the
    contest suggests: the base model and grid that most of its rows have, and its number of seeds.
    """
    if fixed := [key for key in _FIXED if key in keys]:
        raise InputError(f"{fixed[0]}: the contests of {folder} fix this. Leave it out.")
    every = [contest for contest in contests(open_folder(folder).tables.results) if is_strong(contest.adversary)]
    if rejection := keys.get("rejection"):
        every = [contest for contest in every if contest.rejection == (rejection == "allowed")]
    if not every:
        raise InputError(f"{folder} has no such contest under the strong adversary.")
    chosen = [
        contest for dataset in keys.get("dataset", [None]) for contest in narrow(every, dataset, keys.get("norm"))
    ]
    own = {key: value for key, value in keys.items() if key not in _SELECTING}
    return [_experiment(contest) | own for contest in chosen]


def _experiment(contest: Contest) -> dict[str, Any]:
    grids = Counter(series.grid for series in contest.series)
    return {
        "dataset": contest.dataset,
        "model": commonest_model(contest.series),
        "attack": contest.adversary,
        "norm": contest.norm,
        "eps": list(grids.most_common(1)[0][0]),
        "points": contest.n,
        "seeds": max(len(entry.rows) for entry in contest.entries),
        "rejection": "allowed" if contest.rejection else "error",
    }
