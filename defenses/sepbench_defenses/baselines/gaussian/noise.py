"""The base model's votes at x + z, for a bank of noise z that all points share."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.baselines.gaussian.confidence import FIRST_STAGE
from sepbench_defenses.baselines.gaussian.layers import RESHAPING, Pack, Unpack, is_plain, leaves
from sepbench_defenses.models.layers import Standardise

BLOCK = 1024
"""The most samples drawn from one seed."""
KEPT = 2**25
"""Numbers of a bank that stay in memory. Later blocks are drawn again each time."""
BATCH = 2**17
"""Numbers in one batch of noisy copies, so that it stays in the processor's cache."""
FEWEST = 256
"""Copies in a batch, however wide, for smaller ones pay too much for each call."""
WIDEST = 2**13
"""The most outputs of a convolution in the head. A bank of wider samples would not fit in memory."""
TAILS = 10.0
"""A feature's noise exceeds this many σ with a chance below 1e-22."""
NEGLIGIBLE = 1e-5
"""Where float32 moves head(x) by less than this share of the noise, the two are added in float32, which is faster."""


@dataclass(frozen=True)
class Voter:
    """The base model as `tail(head(x))`, where the head is affine, so head(x + z) = head(x) + Wz.

    The noise then goes through the head once, and not once for each point. Without a tail the model is a black box.
    """

    base: sepbench.Model
    affine: nn.Module | None
    """The head, in float64: the certificate needs votes that depend on x + z alone, not on x and z rounded apart."""
    tail: nn.Module | None
    zero: Tensor
    """(1, d)"""
    fixed: tuple[int, ...]
    """The features that no adversary may move. They get no noise."""

    @classmethod
    def of(cls, base: sepbench.Model, zero: Tensor, box: sepbench.Box | None) -> "Voter":
        fixed = box.fixed if box else ()
        parts = list(leaves(base.source)) if isinstance(base.source, nn.Module) else []
        head = list(takewhile(lambda part: is_plain(part, (Standardise, nn.Linear, nn.Conv2d, *RESHAPING)), parts))
        if not any(isinstance(part, nn.Linear | nn.Conv2d) for part in head):
            return cls(base, None, None, zero, fixed)
        affine, tail = copy.deepcopy(nn.Sequential(*head)).requires_grad_(False), parts[len(head) :]
        out = affine(zero.repeat(2, 1))
        if out[0].numel() > WIDEST and any(isinstance(part, nn.Conv2d) for part in head):
            return cls(base, None, None, zero, fixed)
        if out.ndim > 2:
            # The tail gets its images in the order in memory that it is used to.
            shape, usual = out.shape[1:], out.is_contiguous()
            affine.append(nn.Flatten() if usual else Pack())
            tail.insert(0, nn.Unflatten(1, shape) if usual else Unpack(shape))
        return cls(base, affine.double(), nn.Sequential(*tail), zero, fixed)

    @property
    def dimension(self) -> int:
        """How many features get noise, or 1 if none does."""
        return max(1, self.zero.shape[1] - len(self.fixed))

    def head(self, x: Tensor) -> Tensor:
        h: Tensor = x if self.affine is None else self.affine(x.double())
        return h

    def lift(self, noise: Tensor) -> Tensor:
        """Wz for each row z."""
        return noise if self.affine is None else (self.head(noise) - self.head(self.zero)).float()

    def scores(self, h: Tensor) -> Tensor:
        if self.tail is None:
            assert self.base.logits is not None
            return self.base.logits(h)
        self.base.count(len(h))
        scores: Tensor = self.tail(h)
        return scores

    def noisy_scores(self, x: Tensor, lifted: Tensor) -> Tensor:
        """(n, samples, classes) under `lifted` noise at each row of `x`. They have gradients."""
        h = x if self._single is None else self._single(x.float())
        return torch.unflatten(self.scores((h[:, None] + lifted).flatten(0, 1)), 0, (len(x), len(lifted)))

    def mean_scores(self, x: Tensor, lifted: Tensor) -> Tensor:
        """The logarithm of the mean softmax of the `noisy_scores`."""
        return self.noisy_scores(x, lifted).log_softmax(2).logsumexp(1) - math.log(len(lifted))

    def copies_at_once(self, lifted: Tensor) -> int:
        return max(FEWEST, (BATCH if lifted.is_cpu else 64 * BATCH) // lifted.shape[1])

    def ballots(self, h: Tensor, lifted: Tensor) -> Tensor:
        """(n, samples) answers under `lifted` noise at each row of `h` = head(x), from 0 for an abstention."""
        ballots = torch.empty(len(h), len(lifted), dtype=torch.int64, device=h.device)
        most = self.copies_at_once(lifted)
        rows = max(1, most // len(lifted))
        coarse = h.float()
        if ((h - coarse).abs() <= NEGLIGIBLE * lifted[:FIRST_STAGE].abs().amax(0)).all():
            h = coarse
        for noise, columns in zip(lifted.split(most), ballots.split(most, 1), strict=True):
            for part, out in zip(h.split(rows), columns.split(rows), strict=True):
                sepbench.checkpoint()
                copies = (part[:, None] + noise).float().flatten(0, 1)
                labels = self.base(copies) if self.tail is None else self.scores(copies).max(1).indices
                out.copy_(labels.view(len(part), len(noise)))
        return ballots.sub_(sepbench.ABSTAIN)

    def votes(self, h: Tensor, lifted: Tensor) -> Tensor:
        """(n, classes + 1) counts of the `ballots`."""
        ballots = self.ballots(h, lifted)
        return ballots.new_zeros(len(h), self.base.classes + 1).scatter_add_(1, ballots, torch.ones_like(ballots))

    @cached_property
    def _single(self) -> nn.Module | None:
        """The head in float32, which is enough for a gradient."""
        return None if self.affine is None else copy.deepcopy(self.affine).float()


@dataclass(frozen=True)
class Bank:
    """An endless sequence of N(0, σ²I) samples, lifted by `voter`. Sample i depends on `seed` and i alone."""

    voter: Voter
    sigma: float
    seed: int
    _kept: dict[int, Tensor] = field(default_factory=dict)

    def votes(self, h: Tensor, start: int, stop: int) -> Tensor:
        """`Voter.votes` over the samples from `start` to `stop`."""
        return torch.stack([self.voter.votes(h, block) for block in self.blocks(start, stop)]).sum(0)

    def pairs(self, start: int, stop: int) -> Tensor:
        """The samples from `start` to `stop`, and then their opposites."""
        half = torch.cat(list(self.blocks(start, stop)))
        return torch.cat([half, -half])

    def blocks(self, start: int, stop: int) -> Iterator[Tensor]:
        """The samples from `start` to `stop`. Blocks start small, so that a few samples cost little."""
        begin = 0
        while begin < stop:
            size = min(max(begin, FIRST_STAGE), BLOCK)
            if begin + size > start:
                yield self._block(begin, size)[max(0, start - begin) : stop - begin]
            begin += size

    def _block(self, begin: int, size: int) -> Tensor:
        if begin in self._kept:
            return self._kept[begin]
        zero = self.voter.zero
        noise = torch.randn(size, zero.shape[1], generator=sepbench.generator_for(self.seed, begin))
        noise[:, list(self.voter.fixed)] = 0
        with torch.no_grad():
            block = self.voter.lift(noise.mul_(self.sigma).to(zero.device))
        if (begin + size) * block[0].numel() <= KEPT:
            self._kept[begin] = block
        return block
