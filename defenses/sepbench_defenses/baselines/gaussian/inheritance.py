"""A certificate that the smoothed classifier inherits from its base model, in any norm. This project's own.

If f answers y at x + z + δ for every allowed step δ, for more than half of all noise z, then y has a majority at each
x + δ. Linear bounds check single samples, in opposite pairs, and the betting test decides whether more than half pass.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.baselines.gaussian import betting
from sepbench_defenses.baselines.gaussian.noise import Bank
from sepbench_verifiers.graph.capture import read
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.methods.margins import margins, regions_at_once
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import propagate
from sepbench_verifiers.methods.work import finish
from sepbench_verifiers.problems.problems import Problems

WORK = 1.3e7
"""For one point at one ε, in the verifiers' unit."""
LEAST_PAIRS, MOST_PAIRS = 32, 4096
FIRST_LOOK = 6
HOPE = 0.5


@dataclass(frozen=True)
class Inheritance:
    """`network` is the base model, and a point may take `pairs` pairs of its bounds at each ε."""

    network: Network
    pairs: int

    @classmethod
    def of(cls, base: sepbench.Model, x: Tensor) -> "Inheritance | None":
        """None unless the base model is a network that can be read, and is small enough. `x` are sample inputs."""
        if (
            not isinstance(base.source, nn.Module)
            or sum(map(Tensor.numel, base.source.parameters())) > WORK / LEAST_PAIRS
        ):
            return None
        try:
            network = Network.of(read(base.source, x, batches=(1, base.batch(x))).graph)
        except Unsupported:
            return None
        neurons = sum(network.nodes[at].size * network.row_work[at] for at in network.read)
        pairs = int(WORK / 2 / (network.least_work + neurons))
        return cls(network, min(pairs, MOST_PAIRS)) if pairs >= LEAST_PAIRS else None

    def extend(
        self,
        radius: Tensor,
        noise: Bank,
        x: Tensor,
        y: Tensor,
        threat: sepbench.Threat,
        box: sepbench.Box | None,
        alpha: float,
    ) -> Tensor:
        """`radius`, raised to each ε that can be shown. `noise` must not be lifted.

        A point's claims rest on the same samples, and a false one implies one at the least false ε, so one `alpha`
        covers all.
        """
        radius, failed = radius.clone(), torch.zeros_like(y, dtype=torch.bool)
        for eps in filter(None, threat.eps):
            rows = (~failed & (radius < eps)).nonzero()[:, 0]
            regions = sepbench.Moves(x[rows], threat.norm, box).regions(eps)
            problems = Problems.robustness(regions, y[rows], self.network.graph.outputs)
            # Where the bound fails without noise, it seldom holds for most noise.
            shown = self._passes(problems, regions.x.new_zeros(1, x.shape[1]))[:, 0]
            shown[shown.clone()] = self._mostly_passes(problems[shown.nonzero()[:, 0]], noise, alpha)
            radius[rows[shown]], failed[rows[~shown]] = eps, True
        return radius

    def _mostly_passes(self, problems: Problems, noise: Bank, alpha: float) -> Tensor:
        """D is 1 where both samples of a pair pass, and −1 where neither does."""
        regions = problems.regions
        shown, rows = torch.zeros_like(regions.eps).bool(), torch.arange(len(regions), device=regions.x.device)
        values, counts, done = regions.x.new_tensor([1, -1]), regions.x.new_zeros(len(regions), 2), 0
        while len(rows) and done < self.pairs:
            stop = min(self.pairs, done + max(FIRST_LOOK, done // 3))
            z, done = torch.cat(list(noise.blocks(done, stop))), stop
            passed = self._passes(problems[rows], torch.cat([z, -z])).view(len(rows), 2, -1)
            counts += torch.stack([passed.all(1).sum(1), (~passed).all(1).sum(1)], 1)
            shown[rows] = betting.is_positive(counts, values, alpha)
            hopeful = betting.is_worth_going_on(counts, values, alpha, self.pairs / done, HOPE)
            going = ~shown[rows] & (hopeful | (counts[:, 1] == 0))
            rows, counts = rows[going], counts[going]
        return shown

    def _passes(self, problems: Problems, z: Tensor) -> Tensor:
        """(n, samples): whether the base model is proven right on each region, moved by each row of `z`."""
        passed = torch.ones(len(problems) * len(z), dtype=torch.bool, device=z.device)
        for part in filter(len, torch.arange(len(passed), device=z.device).split(regions_at_once(self.network))):
            own = problems[part // len(z)]
            moved = replace(own.regions, x=own.regions.x + z[part % len(z)])
            found = finish(margins(finish(propagate(self.network, moved, WORK)), own.conditions))
            passed[part[found.owner[~found.closed]]] = False
        return passed.view(len(problems), len(z))
