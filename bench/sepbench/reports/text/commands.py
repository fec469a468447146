"""The command that makes a row again."""

import itertools
import shlex
from collections.abc import Mapping

from sepbench.plugins.registry import default_name
from sepbench.reports.standings.boards import Contest, Entry


def command_of(contest: Contest, entry: Entry, runs: Mapping[str, str]) -> str:
    """`runs` gives each run's own command, whose plugin files and device the row needs as well.

    It names the job's whole grid, since `auto` parameters are tuned for all of it.
    """
    row, series = entry.rows[0], entry.series
    names, params = row["adversary"].split("+"), row["adversary_params"].split(";")
    params += [""] * (len(names) - len(params))
    attacks = [f"{name}:{own}" if own else name for name, own in zip(names, params, strict=False)]
    flags = [
        *_carried(runs.get(row["run"], "")),
        ("--dataset", contest.dataset),
        ("--model", series.model),
        ("--defense", series.label),
        *(("--attack", attack) for attack in attacks if attacks != [default_name("attack")]),
        *(("--verifier", each) for each in series.verifier.split("+") if series.verifier != default_name("verifier")),
        *[("--rejection", "allowed")] * contest.rejection,
        ("--norm", contest.norm),
        *(("--eps", repr(eps).removesuffix(".0")) for eps in row["grid"] if not row["curve"]),
        ("--points", str(contest.n)),
        ("--seeds", str(entry.rows[-1]["seed"] + 1)),
        *[("--proofs",)] * (entry.replayed >= 0),
        ("--out", "runs/row"),
    ]
    return shlex.join(["sepbench", "run", *(word for flag in flags for word in flag)])


def _carried(command: str) -> list[tuple[str, str]]:
    try:
        words = shlex.split(command)
    except ValueError:
        return []
    pairs = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words if "=" in word)]
    return [(flag, value) for flag, value in pairs if flag in ("--plugin", "--device")]
