"""The checker's two questions: does a proof prove a VNN-LIB property, and does one prove a claim of robustness?"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from sepbench_checker import cells, network, reader, trees
from sepbench_checker.files import NotReplayable, Rejected, Unreadable, document, require, tidied, unpacked
from sepbench_checker.property import problems
from sepbench_checker.regions import Region

ARITHMETIC = "exact real arithmetic on the stored weights"

Check: TypeAlias = Callable[[Region, int, int | None, dict[str, Any]], None]
"""Takes a region, a label, a target class or None, and the proof's part. It raises `Rejected` unless the model answers
with the label all over the region or, given a target, nowhere with that class."""


def digest(data: bytes) -> str:
    return hashlib.sha256(unpacked(data)).hexdigest()


def replay_property(proof: bytes, model: bytes, stated: bytes) -> None:
    """Returns if the property has no counterexample. Raises `Rejected`, `NotReplayable` or `Unreadable`."""
    found = document(proof)
    with _strictly():
        require(found["model"] == digest(model), "it is about another network")
        require(found.get("property") == digest(stated), "it is about another property")
        boxes, inputs, outputs, echo = problems(unpacked(stated))
        read = reader.read(unpacked(model), echo=echo)
        if read.dimension != inputs or (boxes and len(read.layers[-1].bias) != outputs):
            raise Unreadable("the property has other numbers of inputs and outputs than the network")
        require(len(found["parts"]) == len(boxes), "its parts do not cover the property's boxes")
        for problem, part in zip(boxes, tidied(found["parts"]), strict=True):
            network.check(read.layers, problem, part)


class Model:
    """A model of some `kind`, read once for all the proofs about it."""

    def __init__(self, kind: str, data: bytes) -> None:
        if kind not in KINDS:
            raise NotReplayable(f"the checker has no rule for a model of the kind {kind!r}")
        with _strictly():
            self.digest, self.check = digest(data), KINDS[kind](unpacked(data))

    def replay(self, proof: bytes, claim: dict[str, Any]) -> None:
        """Returns if `claim` is true: see `Region.claimed` and `Check`. It is the caller's, not the proof's."""
        found = document(proof)
        with _strictly():
            require(found["model"] == self.digest, "it is about another model")
            (part,), target = tidied(found["parts"]), claim.get("target")
            self.check(Region.claimed(claim), int(claim["label"]), None if target is None else int(target), part)


def claim_at(table: dict[str, Any], point: int) -> dict[str, Any]:
    """One point's claim, from a table of all. An array with one row holds for every point."""
    return {key: each[point * (len(each) > 1)] if isinstance(each, np.ndarray) else each for key, each in table.items()}


def _network(data: bytes) -> Check:
    read = reader.read(data, order=True)
    scores = np.eye(classes := len(read.layers[-1].bias), classes + 1)

    def check(region: Region, label: int, target: int | None, part: dict[str, Any]) -> None:
        """An error is a rival that scores at least as much as the label; or the target, as much as every class."""
        require(len(region.least) == read.dimension and 0 <= label < classes > 1, "its claim does not fit the network")
        rivals = [each for each in range(classes) if each != label]
        if target is None:
            clauses = (scores[label] - scores[rivals])[:, None]
        else:
            require(target in rivals, "its claim does not fit the network")
            clauses = (np.delete(scores, target, 0) - scores[target])[None]
        network.check(read.layers, network.Problem(region, clauses), part)

    return check


KINDS: dict[str, Callable[[bytes], Check]] = {"onnx": _network, "trees": trees.read, "cells": cells.read}


@contextmanager
def _strictly() -> Iterator[None]:
    try:
        with np.errstate(over="raise", invalid="raise", divide="raise", under="ignore"):
            yield
    except (ArithmeticError, AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError) as error:
        raise Rejected(f"it is malformed ({type(error).__name__}: {str(error)[:100]})") from None
