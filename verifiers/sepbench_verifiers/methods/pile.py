"""The open domains of a branch and bound, and the order in which they are taken."""

from collections.abc import Iterator
from typing import Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from sepbench_verifiers.methods.judge import Judge


class Batch(Protocol):
    @property
    def goal(self) -> Tensor: ...

    def __len__(self) -> int: ...

    def __getitem__(self, chosen: Tensor) -> Self: ...

    @classmethod
    def joined(cls, parts: list[Self]) -> Self: ...


STUCK = "it is too close to call: a part that cannot be split any further stays open"
B = TypeVar("B", bound=Batch)


class Pile(Generic[B]):
    """Each domain has a goal, which belongs to the problem `owner[goal]`. The newest go first, to bound memory."""

    def __init__(self, judge: Judge, owner: Tensor) -> None:
        self.judge, self.owner = judge, owner
        self.stack: list[B] = []
        self.waiting = torch.zeros_like(owner)
        """(goals,): its domains that are neither closed nor being bounded."""
        self.stuck = torch.zeros_like(owner, dtype=torch.bool)
        """(goals,): those with a domain that can neither be closed nor split."""

    def push(self, domains: B) -> None:
        if len(domains):
            self.stack.append(domains)
            self.waiting += domains.goal.bincount(minlength=len(self.owner))

    @property
    def unfinished(self) -> Tensor:
        """(goals,)."""
        return (self.waiting > 0) | self.stuck

    def finished(self) -> list[int]:
        """The problems that have no domain left, and no outcome yet."""
        busy = self.owner[self.unfinished].bincount(minlength=len(self.judge.place)) > 0
        return (self.judge.open & ~busy).nonzero()[:, 0].tolist()

    def turn(self, count: float, size: int) -> Iterator[B]:
        """Batches of at most `size`, until each open problem has had about `count` domains, or has none left."""
        parked, used = list[B](), torch.zeros_like(self.judge.place)
        while self.stack and (self.judge.open & (used < count)).any():
            parts = [self.stack.pop()]
            while self.stack and sum(map(len, parts)) < size * 3 // 4:
                parts.append(self.stack.pop())
            domains = type(parts[0]).joined(parts[::-1])
            owner = self.owner[domains.goal]
            alive, due = self.judge.open[owner], used[owner] < count
            now = alive & due
            now &= now.flip(0).cumsum(0).flip(0) <= size
            if not now.all():
                for pile, chosen in ((parked, alive & ~due), (self.stack, alive & due & ~now)):
                    pile += [domains[chosen.nonzero()[:, 0]]] if chosen.any() else []
                domains = domains[now.nonzero()[:, 0]]
            if len(domains):
                used += owner[now].bincount(minlength=len(used))
                self.waiting -= domains.goal.bincount(minlength=len(self.owner))
                yield domains
        self.stack += reversed(parked)

    def turns(self, size: int) -> Iterator[B]:
        """Batches until nothing is left, in turns that grow, so that one hard problem does not hold up the others."""
        count = 16
        while self.stack and self.judge.open.any():
            yield from self.turn(count := 2 * count, size)
