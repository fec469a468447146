"""Brings what earlier releases stored up to the current format. No other reader tells the formats apart.

Format 1 is release 0.1.0's, and format 2 is 0.2.0's. A migrated record gives the rates that its release gave.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sepbench import __version__
from sepbench.results.archive import FORMAT, Arrays
from sepbench.results.header import Header, slot_of

if TYPE_CHECKING:
    from pandas import DataFrame

_CERTIFYING = ("undefended", "gaussian", "kernel", "pruned-nn", "cube", "ball-carving", "lipschitz")
"""The built-in defenses of 0.1.0, which did not say whose a certificate was."""
_UNWRITTEN = {"verifier": "auto", "rejection": "error"}
"""What a job meant by leaving these out."""


@dataclass(frozen=True)
class Rules:
    """How a release scored, where that differs from this one. `verify` holds each record to its own release's."""

    release: str
    exact_distances: bool = True
    """Otherwise `upper` is the first ε that holds an error, and `radius` has no allowance for rounding."""
    integer_floor: bool = True
    fresh_noise: bool = True
    """Whether a sampled certificate was drawn on other noise than the defense's answers."""
    described: bool = True
    """Whether a record says what its data and its defense are like, and numbers its points."""
    abstention_breaks: bool = True
    """Whether a sampled defense's abstention on a clean point counts in `adv_risk`."""


_RULES = {
    1: Rules("0.1.0", exact_distances=False, integer_floor=False, fresh_noise=False, described=False),
    2: Rules("0.2.0", abstention_breaks=False),
    FORMAT: Rules(__version__),
}


def rules_of(header: Header) -> Rules:
    return _RULES[header.written_as]


def migrated(fields: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """A stored header and its arrays, changed in place to the current format."""
    written = fields["format"]
    for step in (_from_format_1, _from_format_2)[written - 1 :]:
        step(fields, arrays)
    return {"written_as": written} | fields | {"format": FORMAT}, arrays


def _from_format_1(fields: dict[str, Any], arrays: Arrays) -> None:
    job, score = fields["job"], fields["score"]
    job["identity"] |= _UNWRITTEN
    job["verifiers"] = [{"name": _UNWRITTEN["verifier"], "params": {}}]
    job["adversary_version"] = "1"
    if not score:
        return
    arrays["upper"] = np.where(arrays["clean"] == arrays["y"], np.inf, 0.0)
    np.minimum.at(arrays["upper"], arrays["witness_point"], np.array(job["eps"])[arrays["witness_level"]])
    if "certified" in arrays:
        defense = job["identity"]["defense"]
        work = {"tried": job["points"], "queries": 0, "seconds": 0.0, "alone": [0] * len(job["eps"])}
        score["provers"] = [{"name": defense, "access": "white-box", "reason": "", **work}]
        score["claimed"] = defense not in _CERTIFYING or any(note["role"] != "dataset" for note in job["files"])
        arrays["prover"] = np.where(arrays["radius"] > 0, len(score["steps"]), -1).astype(np.int64)


def _from_format_2(fields: dict[str, Any], arrays: Arrays) -> None:
    """The record keeps the name of its file, to which stored tables refer."""
    job = fields["job"]
    named = {key: value for key, value in job["identity"].items() if _UNWRITTEN.get(key) != value}
    job["file"] = slot_of(named, tuple(map(float, job["eps"])), job["points"])


def migrated_table(texts: "DataFrame", columns: Mapping[str, Any]) -> "DataFrame":
    """The cells of a stored CSV file, as text, with the `columns` that later releases added."""
    if "proof" in columns and "proof" not in texts:
        certified = texts["adv_risk_certified"] != ""
        claimed = certified & ~texts["defense"].isin(_CERTIFYING)
        proof = texts["defense"].mask(claimed, "claimed: " + texts["defense"]).where(certified, "")
        grids = texts.groupby("record")["eps"].transform(lambda eps: "+".join(sorted(eps, key=float)))
        texts = texts.assign(proof=proof, claimed=claimed.astype(str), grid=grids, adversary_version="1")
    blanks = {name: {int: "0", bool: "false"}.get(kind, "") for name, kind in columns.items() if name not in texts}
    return texts.assign(**{name: _UNWRITTEN.get(name, blank) for name, blank in blanks.items()})
