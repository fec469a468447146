"""The two ways to label a cell with the base model's plurality, and the cache in front of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

import sepbench
from sepbench_defenses.partition.arrays import Floats, Ints, Mask, blocks, distances, length, ranks_within
from sepbench_defenses.partition.cells import OUTSIDE, Partition
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.table import ABSENT, Table, distinct
from sepbench_defenses.partition.votes import Ballot

EMPTY = -2
"""Scheme A's verdict on a cell that holds no data."""
UNKNOWN = -3
"""Stands for the label of a cell that has not voted yet."""

MAX_CACHED_NUMBERS = 2**23
_CELLS_ONE_BY_ONE = 12

_Draw: TypeAlias = Callable[[Ints, slice], list[Floats] | Floats]
"""For some of a batch of cells, the voters whose turns come next."""


class SchemeA:
    """Votes over the unlabeled `points` in the cell, in their order; `labels` are the base model's for them.

    The first few cells asked for are searched one by one, which keeps a short-lived partition cheap. After
    that, all the points are sorted into cells at once. Both ways give the same labels.
    """

    def __init__(self, partition: Partition, points: Floats, labels: Ints, ballot: Ballot) -> None:
        self._partition, self._points, self._labels, self._ballot = partition, points, labels, ballot
        self._asked = 0

    def __call__(self, keys: Ints) -> Ints:
        self._asked += len(keys)
        if self._partition.stateful or self._asked <= _CELLS_ONE_BY_ONE:
            return np.array([self._vote(key) for key in keys], dtype=np.int64)
        table, verdicts = self._census
        numbers = table.get(keys)
        return np.where(numbers == ABSENT, EMPTY, verdicts[numbers])

    def _vote(self, key: Ints) -> int:
        centre, radius, p = self._partition.enclosure(key)
        radius = radius * 1.000001 + 1e-14 * float(length(centre, p))  # Far out, the centre itself is rounded.
        ballot = self._ballot
        votes = np.empty(0, dtype=np.int64)
        start = 0
        while start < len(self._points) and len(votes) < ballot.votes:
            sepbench.checkpoint()
            stop = start + min(max(1024, 3 * start), 2**21 // len(centre))
            near = start + np.flatnonzero(distances(centre[None], self._points[start:stop], p)[0] <= radius)
            while len(near) and len(votes) < ballot.votes:
                size = 2 * (ballot.first if len(votes) < ballot.first else ballot.votes - len(votes))
                rows, near = near[:size], near[size:]
                inside = (self._partition.locate(self._points[rows].astype(np.float64)) == key).all(1)
                votes = np.concatenate([votes, self._labels[rows[inside]]])[: ballot.votes]
                if len(votes) >= ballot.first and (votes[: ballot.first] == votes[0]).all():
                    return int(votes[0])
            start = stop
        return int(ballot.winner(ballot.tally(np.zeros_like(votes), votes, 1))[0]) if len(votes) else EMPTY

    @cached_property
    def _census(self) -> tuple[Table, Ints]:
        """The number of each cell that holds data, and the label for each number."""
        table, cells = number_cells(self._partition, self._points)
        order = np.argsort(cells, kind="stable")
        cells, labels, turn = cells[order], self._labels[order], ranks_within(np.bincount(cells))
        ballot = self._ballot
        early, full = (
            ballot.tally(cells[turn < n], labels[turn < n], len(table)) for n in (ballot.first, ballot.votes)
        )
        return table, ballot.winner(np.where(_unanimous(early)[:, None], early, full))


@dataclass(frozen=True)
class SchemeB:
    """Votes over points uniform in the cell, from a generator seeded by (`seed`, cell). `ask` is the base model."""

    partition: Partition
    ask: Callable[[Floats], Ints]
    ballot: Ballot
    seed: int

    def __call__(self, keys: Ints) -> Ints:
        size = self.ballot.votes * max(16, len(self.partition.enclosure(keys[0])[0])) // 4
        return np.concatenate([self._vote(keys[part]) for part in blocks(len(keys), size)])

    def _vote(self, keys: Ints) -> Ints:
        ballot = self.ballot
        draw = self._drawer(keys)
        early = draw(np.arange(len(keys)), slice(0, ballot.first))
        tally = self._tally(early)
        split = np.flatnonzero(~_unanimous(tally) & (ballot.votes > ballot.first))
        late = draw(split, slice(ballot.first, ballot.votes))
        if len(split):
            tally[split] += self._tally(late)
        # A float32 model can answer a borderline point differently in a batch of another shape. Where one
        # vote could turn the result, the count that stands is the one made with the cell alone in its batch.
        top = np.sort(tally, axis=1)
        for i in np.flatnonzero(top[:, -1] - top[:, -2] <= 2):
            tally[i] = self._tally([np.concatenate([early[i], *(late[j] for j in np.flatnonzero(split == i))])])[0]
        return ballot.winner(tally)

    def _drawer(self, keys: Ints) -> _Draw:
        rngs = [np.random.default_rng(sepbench.seed_of(self.seed, key.tobytes())) for key in keys]
        return lambda rows, turns: [self.partition.sample(keys[i], turns.stop - turns.start, rngs[i]) for i in rows]

    def _tally(self, samples: list[Floats] | Floats) -> Ints:
        cells = np.repeat(np.arange(len(samples)), [len(points) for points in samples])
        points = np.concatenate(samples) if isinstance(samples, list) else samples.reshape(len(cells), -1)
        return self.ballot.tally(cells, self.ask(points), len(samples))


@dataclass(frozen=True)
class CubeSchemeB(SchemeB):
    """All cubes seat their voters alike. Each still has independent uniform ones, as the `Ballot` needs.

    So a proof can follow a voter through countless cubes, which could not each be asked for a sample of their own.
    """

    partition: Cubes

    @cached_property
    def voters(self) -> Floats:
        """(votes, d), in the cube whose key is 0."""
        rng = np.random.default_rng(sepbench.seed_of(self.seed, "voters"))
        return self.partition.sample(np.zeros(self.partition.width, dtype=np.int64), self.ballot.votes, rng)

    def _drawer(self, keys: Ints) -> _Draw:
        return lambda rows, turns: self.voters[turns] + self.partition.side * keys[rows, None]


class CellLabels:
    """The label of every cell: by `a` if it has data, else by `b`, else an abstention. Each cell votes once."""

    def __init__(self, partition: Partition, a: SchemeA | None, b: SchemeB | None) -> None:
        self.a, self.b = a, b
        self.sampled = 0
        """How many cells have voted by `b`."""
        self._width = partition.width
        self._cache = Table(self._width, UNKNOWN)

    def __call__(self, keys: Ints) -> Ints:
        labels = self._cache.get(keys)
        missing = np.flatnonzero(labels == UNKNOWN)
        if len(missing):
            fresh, place = distinct(keys[missing])
            verdicts = self._vote(fresh)
            labels[missing] = verdicts[place]
            if len(self._cache) * (self._width + 16) > MAX_CACHED_NUMBERS:
                self._cache = Table(self._width, UNKNOWN)  # A forgotten cell votes the same way again.
            self._cache.put(fresh, verdicts)
        return labels

    def at_hand(self, keys: Ints) -> Ints:
        """The labels that take no evaluation of the base model; `UNKNOWN` for the rest."""
        return self(keys) if self.b is None else self._cache.get(keys)

    def _vote(self, keys: Ints) -> Ints:
        labels = np.where(keys[:, 0] == OUTSIDE, sepbench.ABSTAIN, EMPTY)
        for scheme in (self.a, self.b):
            todo = np.flatnonzero(labels == EMPTY)
            if scheme is not None and len(todo):
                labels[todo] = scheme(keys[todo])
                self.sampled += len(todo) if scheme is self.b else 0
        return np.where(labels == EMPTY, sepbench.ABSTAIN, labels)


def number_cells(partition: Partition, points: Floats) -> tuple[Table, Ints]:
    """A table that numbers the cells of `points` from 0, and each point's number."""
    table = Table(partition.width)
    parts = [table.number(partition.locate(points[rows].astype(np.float64))) for rows in blocks(len(points), 256)]
    return table, np.concatenate(parts)


def _unanimous(tally: Ints) -> Mask:
    agreed: Mask = tally.max(1) == tally.sum(1)
    return agreed
