"""Looks for a counterexample in boxes: the best of random inputs, then projected gradient steps on each clause."""

from collections.abc import Callable, Iterator
from itertools import count

import torch
from torch import Tensor

from sepbench_verifiers.competition.vnnlib import Property

MOST_STARTS = 512
BATCH = 2**18
"""Features, over all the inputs of a batch."""


def attack(network: Callable[[Tensor], Tensor], stated: Property, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """An endless search. After each pass through `network`, it yields the boxes (k,) and inputs (k, d) that seem to
    be counterexamples, the clearest first, and usually none. Rounds grow longer, so easy cases end early."""
    generator, dimension = torch.Generator().manual_seed(seed), stated.least.shape[1]
    moving, turn = int((stated.most > stated.least).sum(1).max()), 0
    nearest = torch.full((len(stated.conditions),), torch.inf, dtype=torch.float64)
    for round_ in count():
        starts = max(4, min(16 << min(round_, 8), MOST_STARTS, BATCH // dimension))
        aimed, turn = (torch.arange(starts) + turn) % len(nearest), turn + starts
        if round_ % 2:  # Three starts in four go to the clause that has come nearest, and the rest to the next.
            aimed = nearest.argsort()[torch.arange(starts).remainder(4).div(3).long() % len(nearest)]
        clauses = stated.conditions[aimed]
        least, most = stated.least[clauses.owner].float(), stated.most[clauses.owner].float()

        def hits(x: Tensor, excess: Tensor, owner: Tensor = clauses.owner) -> tuple[Tensor, Tensor]:
            worst, order = excess.detach().amax(1).sort()
            return owner[chosen := order[worst <= 0][:4]], x.detach()[chosen].double()

        # Draws pay where few features move. Some fall on faces and corners, where extremes often are.
        x, best = least / 2 + most / 2, torch.full((starts,), torch.inf, dtype=torch.float64)
        for _ in range(min(8 << min(round_, 8), 64) if moving <= 16 else 1):
            spread = 1 + 2 * torch.rand(starts, 1, generator=generator) ** 2
            share = (torch.rand(least.shape, generator=generator) - 0.5) * spread + 0.5
            drawn = torch.lerp(least, most, share).clamp(least, most)
            with torch.no_grad():
                excess = clauses.excess(network(drawn))
            better = excess.amax(1) < best
            x, best = drawn.where(better[:, None], x), excess.amax(1).where(better, best)
            yield hits(drawn, excess)

        steps, momentum = min(15 << min(round_, 8), 120), torch.zeros_like(x)
        first = 10 ** -(0.3 + (2 if moving <= 16 else 0.8) * torch.rand(starts, 1, generator=generator))
        # In many dimensions random inputs all give like outputs, so first steps go in a random direction of the
        # outputs (Tashiro et al. 2020).
        for step in range(-4 if round_ and moving > 16 else 0, steps):
            with torch.enable_grad():
                excess = clauses.excess(outputs := network(x.requires_grad_()))
                if step == -4:
                    direction = torch.randn(outputs.shape, generator=generator)
                loss = (outputs * direction if step < 0 else excess.relu()).sum()
            nearest.scatter_reduce_(0, aimed, excess.detach().amax(1).nan_to_num(torch.inf), "amin")
            yield hits(x, excess)
            if not loss.requires_grad:
                break
            slope = torch.autograd.grad(loss, x)[0].nan_to_num()
            momentum = momentum / 2 + slope / slope.abs().sum(1, keepdim=True).clamp(min=1e-30)
            size = (most - least) * (0.5 if step < 0 else first * 0.03 ** (step / steps))
            x = (x.detach() - size * momentum.sign()).clamp(least, most)
