"""Proves that the base model has one answer all over a region, for certificates that a defense inherits from it."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn

import sepbench
from sepbench_verifiers.graph.capture import read
from sepbench_verifiers.graph.graph import Graph, Node, Unsupported
from sepbench_verifiers.methods.margins import margins, regions_at_once
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.propagation import propagate
from sepbench_verifiers.methods.work import finish
from sepbench_verifiers.operators.affine import Affine
from sepbench_verifiers.operators.base import UNIT
from sepbench_verifiers.operators.maps import Scale
from sepbench_verifiers.problems.norms import L2
from sepbench_verifiers.problems.problems import Problems
from sepbench_verifiers.problems.regions import Regions


class Constancy(Protocol):
    @property
    def work(self) -> float:
        """For one region, in the verifiers' unit."""

    def holds(self, regions: Regions, y: Tensor) -> Tensor:
        """(n,) the regions on which the base model is proven to answer `y`."""

    def blurred(self, blur: float) -> "Constancy":
        """The proof for inputs that, besides, move by up to `blur` in each feature and are then rounded to float32."""


def constancy_of(base: sepbench.Model, x: Tensor, box: sepbench.Box | None, work: float) -> Constancy | None:
    """A proof that takes at most `work` for a region, if there is one. `x` are sample inputs."""
    if isinstance(base.source, nn.Module) and sum(map(Tensor.numel, base.source.parameters())) <= 2 * work:
        try:
            bounded = Bounded(Network.of(read(base.source, x, batches=(1, base.batch(x))).graph))
        except Unsupported:
            pass
        else:
            return bounded if bounded.work <= work else None
    # Anyone else's certificate is only claimed, and would rank as proved once a built-in defense handed it on.
    ours = type(base.source).__module__.startswith("sepbench_datasets.")
    # A model's own certificate covers valid inputs only, and defenses ask it outside the box too.
    return Certified(base, work) if base.certify and ours and box is None else None


@dataclass(frozen=True)
class Bounded:
    """By linear bounds on a network."""

    network: Network

    @property
    def work(self) -> float:
        network = self.network
        return network.least_work + sum(network.nodes[at].size * network.row_work[at] for at in network.read)

    def holds(self, regions: Regions, y: Tensor) -> Tensor:
        held = torch.ones_like(y, dtype=torch.bool)
        for part in filter(len, torch.arange(len(y), device=y.device).split(regions_at_once(self.network))):
            problems = Problems.robustness(regions[part], y[part], self.network.graph.outputs)
            bounds = finish(propagate(self.network, problems.regions), sepbench.checkpoint)
            found = finish(margins(bounds, problems.conditions))
            held[part[found.owner[~found.closed]]] = False
        return held

    def blurred(self, blur: float) -> "Bounded":
        """A first layer copies the input, and the blur is its rounding error, for which every bound allows."""
        first, *others = self.network.nodes
        ones = torch.ones(first.size, dtype=torch.float64, device=self.network.graph.device)
        copy = Node(Affine((Scale(ones),), 0 * ones, 2 * UNIT, ones * blur * (1 + 2 * UNIT)), (0,))
        later = (replace(node, sources=tuple(source + 1 for source in node.sources)) for node in others)
        return Bounded(Network(Graph((first, copy, *later))))


@dataclass(frozen=True)
class Certified:
    """By the certificate of a built-in task's own model, if deterministic. Its unknown cost counts as `work`."""

    base: sepbench.Model
    work: float
    blur: float = 0.0

    def holds(self, regions: Regions, y: Tensor) -> Tensor:
        assert self.base.certify is not None
        if not len(y):
            return torch.zeros_like(y, dtype=torch.bool)
        norm, widest = regions.norm, 1.0 if regions.unit is None else float(regions.unit.max())
        reach = widest * float(regions.eps.max()) + float(norm.length(torch.full_like(regions.x[0], self.blur)))
        # Both the centres and the inputs around them are rounded.
        needed = reach + 4 * UNIT * (reach + norm.length(regions.x))
        found = self.base.certify(regions.x.float(), y.clone(), sepbench.Threat(norm, (float(needed.max()),)))
        return torch.zeros_like(y, dtype=torch.bool) if found is None or found.alpha else found.radius >= needed

    def blurred(self, blur: float) -> "Certified":
        return replace(self, blur=blur)

    @property
    def axes(self) -> int | None:
        """Set if the model sees the features after so many only by their ℓ2 length, which may stand for them."""
        return getattr(self.base.source, "axes", None)

    def holds_folded(self, low: Tensor, high: Tensor, y: Tensor, limit: int) -> Tensor:
        """(n,) the boxes (n, `axes` + 1) of such inputs on which it answers `y`. Each may be cut `limit` times."""
        assert self.base.certify is not None
        assert not self.blur
        held, spent = torch.ones_like(y, dtype=torch.bool), torch.zeros_like(y)
        owner = torch.arange(len(y))
        while len(owner):
            sepbench.checkpoint()
            middle, needed = (low + high) / 2, L2.length(high - low) * (0.5 + 1e-9)
            found = self.base.certify(middle, y[owner], sepbench.Threat(L2, (1.0,)))
            if found is None or found.alpha:
                return torch.zeros_like(held)
            short = ~(found.radius > needed + 1e-15 * L2.length(middle))
            spent += owner[short].bincount(minlength=len(y))
            held[owner[~(found.radius > 0)]] = False
            held &= spent <= limit
            owner, low, middle, high = (each[short & held[owner]] for each in (owner, low, middle, high))
            cut = nn.functional.one_hot((high - low).argmax(1), low.shape[1]).bool()
            owner = owner.repeat(2)
            low, high = torch.cat([low, middle.where(cut, low)]), torch.cat([middle.where(cut, high), high])
        return held
