"""The tables behind every report, derived from records."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sepbench.contracts.errors import InputError
from sepbench.results.record import Record
from sepbench.results.rows import Row, attack_rows, point_columns, result_rows
from sepbench.results.store import Store, current


def _typed(kind: type, names: str) -> dict[str, type]:
    return dict.fromkeys(names.split(), kind)


_IDENTITY = {
    **_typed(str, "dataset model defense params label adversary adversary_params"),
    "oblivious": bool,
    "norm": str,
    "seed": int,
    **_typed(str, "verifier rejection threat"),
}
COLUMNS: dict[str, Mapping[str, Any]] = {
    "results": {
        **_typed(str, "dataset model defense params adversary norm"),
        "eps": float,
        **_typed(int, "seed n"),
        **_typed(float, "risk adv_risk adv_risk_certified separation ratio excess query_us fit_s"),
        **_typed(str, "flags status label chosen adversary_params"),
        "oblivious": bool,
        **_typed(float, "risk_low risk_high adv_risk_low adv_risk_high"),
        **_typed(float, "adv_risk_certified_low adv_risk_certified_high alpha"),
        "implied": int,
        **_typed(float, "separation_upper separation_closed_form padded abstained base_risk constant_risk"),
        **_typed(float, "query_cold_us query_single_us query_single_cold_us base_evals base_evals_cold"),
        **_typed(float, "train_s attack_s attack_queries"),
        "statistics": str,
        **_typed(int, "dimension classes"),
        **_typed(str, "units points_digest description dataset_description record run"),
        **_typed(str, "proof proof_note verifier adversary_version rejection"),
        "claimed": bool,
        **_typed(float, "separation_all ratio_all unresolved proof_s"),
        "n_all": int,
        "grid": str,
        "draws": int,
        "threat": str,
        "replayed": float,
        "curve": bool,
    },
    "attacks": {
        **_IDENTITY,
        "eps": float,
        **_typed(str, "attack access reason"),
        **_typed(int, "n first sample alone together tried queries"),
        "seconds": float,
        "record": str,
    },
    "skipped": {**_IDENTITY, **_typed(str, "outcome reason run")},
    "runs": _typed(str, "run command version hardware libraries"),
    "points": {
        **_typed(str, "dataset model defense label adversary norm"),
        **_typed(int, "seed point"),
        "index": "Int64",
        **_typed(int, "y clean"),
        **_typed(float, "lower upper"),
        **_typed(str, "record threat"),
    },
}


@dataclass(frozen=True)
class Picture:
    """A planar job's decisions on a grid (h, w), whose row 0 is at the bottom, and its witnesses."""

    record: str
    extent: tuple[float, float, float, float]
    labels: NDArray[Any]
    cells: NDArray[Any] | None
    x: NDArray[Any]
    y: NDArray[Any]
    witness_point: NDArray[Any]
    witness: NDArray[Any]
    witness_eps: NDArray[Any]


@dataclass(frozen=True)
class Tables:
    results: pd.DataFrame
    attacks: pd.DataFrame
    skipped: pd.DataFrame
    runs: pd.DataFrame
    pictures: tuple[Picture, ...] = ()
    points: pd.DataFrame = field(default_factory=lambda: _points([]))
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By `record`, where the record has them."""


def load_tables(folders: Iterable[Path | str]) -> Tables:
    """Merge run folders. Where two give the same row on the same test points, the later folder's counts."""
    owners: dict[Hashable, tuple[Record, float]] = {}
    for folder in folders:
        contents = Store(Path(folder)).read_existing()
        if contents.damaged:
            raise InputError(f"{contents.damaged[0]}. Repeat the run to recompute it.")
        for row, (record, eps) in row_owners(contents.records).items():
            about = record.header.about
            owners[row, about and about.points_digest] = record, eps
    return _tables(owners.values())


def tables_of(records: Sequence[Record]) -> Tables:
    """The tables of one folder's records, given oldest first."""
    return _tables(row_owners(records).values())


def row_owners(records: Sequence[Record]) -> dict[Hashable, tuple[Record, float]]:
    """For each (dataset, model, defense, adversary, norm, seed, ε), the latest record that speaks of it."""
    return {
        (record.header.job.identity.model_dump_json(exclude={"label"}), eps): (record, eps)
        for record in current(records)
        for eps in record.header.job.eps
    }


def _tables(owners: Iterable[tuple[Record, float]]) -> Tables:
    owned: dict[int, tuple[Record, set[float]]] = {}
    for record, eps in owners:
        owned.setdefault(id(record), (record, set()))[1].add(eps)
    rows: dict[str, list[Row]] = {name: [] for name in ("results", "attacks", "skipped", "runs")}
    pictures, points, names = [], [], {}
    for record, grid in sorted(owned.values(), key=lambda pair: pair[0].header.job.slot):
        header = record.header
        rows["results"] += [row for row in result_rows(record) if row["eps"] in grid]
        rows["attacks"] += [row for row in attack_rows(record) if row["eps"] in grid]
        rows["runs"].append({"run": header.origin.run, **header.origin.model_dump()})
        if header.score:
            points.append(pd.DataFrame(point_columns(record)))
        if header.about and header.about.class_names:
            names[header.job.slot] = header.about.class_names
        if header.failure:
            outcome = "failed" if header.outcome == "done" else header.outcome
            note = {"outcome": outcome, "reason": header.failure, "run": header.origin.run}
            rows["skipped"].append(header.job.identity.model_dump() | note)
        if "picture_labels" in record.arrays:
            pictures.append(_picture(record))
    frames = {name: _frame(name, rows[name]) for name in rows}
    return Tables(**frames, pictures=tuple(pictures), points=_points(points), class_names=names)


def _points(frames: list[pd.DataFrame]) -> pd.DataFrame:
    columns = COLUMNS["points"]
    return (pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=list(columns))).astype(columns)


def _frame(name: str, rows: list[Row]) -> pd.DataFrame:
    columns = COLUMNS[name]
    frame = pd.DataFrame(rows, columns=list(columns)).astype(columns)
    if name == "runs":
        return frame.drop_duplicates().sort_values(["command", "run"], ignore_index=True)
    order = [
        "dataset",
        "oblivious",
        "norm",
        "model",
        "defense",
        "params",
        "adversary",
        "adversary_params",
        "eps",
        "seed",
    ]
    return frame.sort_values([column for column in order if column in columns], kind="stable", ignore_index=True)


def _picture(record: Record) -> Picture:
    arrays = record.arrays
    scored = arrays["witness_level"] < len(record.header.job.eps)
    left, right, bottom, top = arrays["picture_extent"].tolist()
    return Picture(
        record.header.job.slot,
        (left, right, bottom, top),
        arrays["picture_labels"],
        arrays.get("picture_cells"),
        arrays["picture_x"],
        arrays["y"],
        arrays["witness_point"][scored],
        arrays["witness"][scored],
        np.array(record.header.job.eps)[arrays["witness_level"][scored]],
    )
