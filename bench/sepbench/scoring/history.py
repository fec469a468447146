"""Saves a job's work as it goes, and starts a job from work that was done before.

Errors that are taken over are judged again. Radii are taken as they are, so they must be of the very same classifier,
points and threat model: the runner sees to that.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from sepbench.results import archive
from sepbench.results.record import Record
from sepbench.scoring.ledger import Ledger
from sepbench.scoring.stages import Chunk, Entrant

SAVE_EVERY_S = 2.0
_PAUSE_PER_COST = 50
_WORK = ("reason", "answered", "queries", "seconds")
_MARK = "mark."


@dataclass(eq=False)
class History:
    """The `saved` chunks of an interrupted job, by their first point; or an `earlier` record, of less effort."""

    saved: Mapping[int, bytes] = field(default_factory=dict)
    earlier: Record | None = None
    save: Callable[[int, bytes], None] | None = None
    fingerprint: str = ""
    _next_save: float = field(init=False, default_factory=lambda: time.monotonic() + SAVE_EVERY_S)

    def of(self, fingerprint: str) -> "History":
        """Only the work that was done on the defense with this `fingerprint`."""
        saved = {first: state for first, state in self.saved.items() if _unpacked(state)[0]["defense"] == fingerprint}
        same = self.earlier and self.earlier.header.score and self.earlier.header.score.fingerprint == fingerprint
        return replace(self, saved=saved, earlier=self.earlier if same else None, fingerprint=fingerprint)

    def restore(self, chunk: Chunk[Ledger], first: int, entrants: Sequence[Entrant]) -> bool:
        """Enter what is known of the chunk that starts at point `first`. Returns whether there was anything."""
        if first in self.saved:
            _resume(chunk, entrants, self.saved[first])
        elif self.earlier:
            _continue(chunk.ledger, first, entrants, self.earlier)
        return first in self.saved or self.earlier is not None

    def keep(self, chunk: Chunk[Ledger], first: int, entrants: Sequence[Entrant], *, now: bool = False) -> None:
        """Save the chunk, seldom enough that this takes a small share of the time."""
        if self.save and (now or time.monotonic() >= self._next_save):
            start = time.monotonic()
            self.save(first, _state(chunk, entrants, self.fingerprint))
            self._next_save = start + max(SAVE_EVERY_S, _PAUSE_PER_COST * (time.monotonic() - start))


def adopt_radii(ledger: Ledger, lower: Tensor, prover: Tensor, by: Mapping[int, tuple[Entrant, float]]) -> None:
    """Take over the radii `lower` (n,). `by` leads from a number in `prover` (n,) to its stage here, and its α."""
    for number, (entrant, alpha) in by.items():
        rows = (prover == number).nonzero()[:, 0]
        ledger.proofs.restore(entrant.author, entrant.source.number, rows, lower[rows], alpha)


def _adopt_errors(ledger: Ledger, rows: Tensor, witness: Tensor, finder: Tensor, by: Mapping[int, Entrant]) -> None:
    for number, entrant in by.items():
        own = finder == number
        ledger.submit(entrant.source, rows[own], witness[own], ledger.upper.clone(), minimal=False)


def _state(chunk: Chunk[Ledger], entrants: Sequence[Entrant], fingerprint: str) -> bytes:
    ledger, target = chunk.ledger, chunk.target
    header = {
        "format": archive.FORMAT,
        "defense": fingerprint,
        "work": [[getattr(entrant, name) for name in _WORK] for entrant in entrants],
        "alphas": list(ledger.proofs.alphas.items()),
        "flags": sorted(ledger.flags),
        "notes": [key for key, value in target.notes.items() if isinstance(key, str) and value is True],
    }
    # Scores that an attack recovered cannot be saved, so it must run again to recover them.
    redone = tuple(f"{each.source.number}." for each in entrants if each.is_attack and target.recovered)
    arrays = {_MARK + name: mark for name, mark in chunk.marks.items() if not name.startswith(redone)}
    arrays |= {"lower": ledger.proofs.lower, "prover": ledger.proofs.prover, "abstention": ledger.abstention}
    arrays |= {"witness": ledger.witness[ledger.finder >= 0], "finder": ledger.finder}
    return archive.pack(json.dumps(header).encode(), {name: each.cpu().numpy() for name, each in arrays.items()})


def _unpacked(state: bytes) -> tuple[dict[str, Any], archive.Arrays]:
    return archive.unpack(state, "the saved work")


def _resume(chunk: Chunk[Ledger], entrants: Sequence[Entrant], state: bytes) -> None:
    ledger, (header, stored) = chunk.ledger, _unpacked(state)
    arrays = {name: torch.tensor(array, device=ledger.upper.device) for name, array in stored.items()}
    for entrant, work in zip(entrants, header["work"], strict=True):
        vars(entrant).update(zip(_WORK, work, strict=True))
    adopt_radii(ledger, arrays["lower"], arrays["prover"], {n: (entrants[n], alpha) for n, alpha in header["alphas"]})
    rows = (arrays["finder"] >= 0).nonzero()[:, 0]
    _adopt_errors(ledger, rows, arrays["witness"], arrays["finder"][rows], dict(enumerate(entrants)))
    ledger.abstention = ledger.abstention.minimum(arrays["abstention"])
    ledger.flags.update(header["flags"])
    chunk.target.notes.update(dict.fromkeys(header["notes"], True))
    chunk.marks.update({name.removeprefix(_MARK): mark for name, mark in arrays.items() if name.startswith(_MARK)})


def _continue(ledger: Ledger, first: int, entrants: Sequence[Entrant], record: Record) -> None:
    """Stages are matched by name. A sampled certificate is left behind: with a second try, its α would double."""
    score, stored, end = record.header.score, record.arrays, first + len(ledger.points)
    assert score is not None
    named = {(each.is_attack, each.method.name.partition(":")[0]): each for each in entrants}
    stages = [(True, step) for step in score.steps] + [(False, step) for step in score.provers]
    keys = [(is_attack, step.name.partition(":")[0]) for is_attack, step in stages]
    by = {number: named[key] for number, key in enumerate(keys) if key in named}

    def tensor(name: str, rows: object) -> Tensor:
        return torch.tensor(stored[name][rows], device=ledger.upper.device)  # type: ignore[call-overload]

    if score.alpha == 0:
        prover = tensor("prover", slice(first, end))
        used = {number: (by[number], 0.0) for number in prover.unique().tolist() if number in by}
        adopt_radii(ledger, tensor("radius", slice(first, end)), prover, used)
    own = (stored["witness_point"] >= first) & (stored["witness_point"] < end)
    _adopt_errors(ledger, tensor("witness_point", own) - first, tensor("witness", own), tensor("witness_step", own), by)
