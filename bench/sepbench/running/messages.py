"""What passes between a worker and its owner, besides reports of progress."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from sepbench.running.parcels import Parcel


class Sendable(Protocol):
    @property
    def parcels(self) -> set[str]: ...
    def perform(self, parcels: Mapping[str, Parcel]) -> object: ...


@dataclass(frozen=True)
class Failure:
    """Why an order gave no result. If `refused`, the fault is in what the user gave."""

    reason: str
    applicable: bool = True
    trace: str = ""
    refused: bool = False


@dataclass(frozen=True)
class Answer:
    result: object
    imports: list[str]
    """The slow imports that the worker has made."""
