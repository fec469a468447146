"""Learns the sites of a Voronoi partition, so that points lie far from the cells of other labels.

The margin is that of nearest-prototype classifiers (Voráček and Hein 2022): a point's least distance to the bisector
between its nearest site of its own label and a site of another. Here it also counts the room that the box leaves.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

import sepbench

BATCH = 256
RIVALS = 3
LEAST_STEPS = 300
POINTS_PER_SITE = 10
RATE = 0.03
"""Adam's peak rate, in units of a feature's typical spread."""
SOFTNESS = 0.2
"""The width of the loss's step from certified to not, in units of the largest ε."""
_REFRESH = 100
_KNOTS, _CONTRAST = 4, 1.2


def seed_sites(data: sepbench.Split, count: int, generator: torch.Generator) -> sepbench.Split:
    """Up to `count` sites, shared equally among the labels. Each lies midway from a point to its label's mean."""
    labels, rows, means = data.y.unique(), [], []
    for label in labels:
        own = (data.y == label).nonzero()[:, 0]
        size = max(1, min(count // len(labels), len(own) // POINTS_PER_SITE))
        rows.append(own[torch.randperm(len(own), generator=generator)[:size].to(own.device)])
        means.append(data.x[own].mean(0).expand(size, -1))
    chosen = data[torch.cat(rows)]
    return sepbench.Split((chosen.x + torch.cat(means)) / 2, chosen.y)


def jittered_batches(
    data: sepbench.Split, jitter: float, box: sepbench.Box | None, generator: torch.Generator, size: int = BATCH
) -> Iterator[sepbench.Split]:
    """Endless random batches. Each point moves by `jitter` times the difference between two others of its label."""
    labels, order = data.y.sort(stable=True)
    while True:
        batch = data[torch.randint(len(data), (size,), generator=generator).to(order.device)]
        if jitter:
            first, end = torch.searchsorted(labels, batch.y), torch.searchsorted(labels, batch.y, right=True)
            drawn = torch.randint(2**31, (2, size), generator=generator).to(order.device)
            one, other = data.x[order[first + drawn % (end - first)]]
            batch = sepbench.Split((batch.x + jitter * (one - other)).clamp(*sepbench.limits(batch.x, box)), batch.y)
        yield batch


def warped(
    batches: Iterator[sepbench.Split],
    shape: tuple[int, ...],
    warp: float,
    box: sepbench.Box | None,
    generator: torch.Generator,
) -> Iterator[sepbench.Split]:
    """The images of `batches`, bent smoothly: each knot of a coarse grid moves by N(0, `warp`²I) pixels."""
    *_, rows, columns = shape
    knots = torch.eye(_KNOTS**2).view(-1, 1, _KNOTS, _KNOTS)
    fields = functional.interpolate(knots, (rows, columns), mode="bicubic", align_corners=True).flatten(1)
    fields = torch.kron(fields, torch.tensor([2 * warp / columns, 2 * warp / rows]).diag())
    still = functional.affine_grid(torch.eye(2, 3)[None], [1, 1, rows, columns], align_corners=False).flatten()
    for batch in batches:
        grid = torch.addmm(still, torch.randn(len(batch), len(fields), generator=generator), fields)
        images, grid = batch.x.view(len(batch), -1, rows, columns), grid.view(-1, rows, columns, 2).to(batch.x.device)
        x = functional.grid_sample(images, grid, align_corners=False).flatten(1)
        low, high = sepbench.limits(x, box)
        if (middle := (low[0] + high[0]) / 2).isfinite().all():
            # Interpolation blurs pixels away from the box's walls, which shield them from the adversary.
            x = x.sub_(middle).mul_(_CONTRAST).add_(middle)
        yield sepbench.Split(x.clamp_(low, high), batch.y)


def learn_sites(
    sites: sepbench.Split,
    data: sepbench.Split,
    batches: Iterator[sepbench.Split],
    threat: sepbench.Threat,
    box: sepbench.Box | None,
    epochs: int,
) -> Tensor:
    """(m, d) sites that raise a smoothed share of `data` with a margin above ε, averaged over the threat's ε."""
    centre, spread = data.x.mean(0), float(data.x[:4096].var(0, correction=0).mean().sqrt()) or 1.0
    d, dual = len(centre), sepbench.dual_norm(threat.norm)
    # An ε of 0 gives no scale, and one far beyond the data no gradient.
    radii = centre.new_tensor([eps / spread for eps in threat.eps]).clamp(max=2 * d ** (1 / threat.norm))
    reach = max(float(radii.max()), 0.05 * d ** (1 / threat.norm - 0.5))
    usual_step = spread * reach / d ** (1 / threat.norm)
    moving = ((sites.x - centre) / spread).requires_grad_()
    optimiser = torch.optim.Adam([moving], fused=True)
    labels = sites.y.unique()
    # Adding a row of infinities is many times as fast as masking.
    own, foreign = (torch.where(mask, math.inf, 0) for mask in (sites.y == labels[:, None], sites.y != labels[:, None]))
    steps = max(LEAST_STEPS, epochs * len(data) // BATCH) if len(labels) > 1 else 0
    for step, batch in zip(range(steps), batches, strict=False):
        sepbench.checkpoint()
        progress = (step + 0.5) / steps
        optimiser.param_groups[0]["lr"] = RATE * min(20 * progress, 1 - progress)
        x = (batch.x - centre) / spread
        with torch.no_grad():
            if step % _REFRESH == 0:
                apart = torch.cdist(moving, moving, p=dual).clamp(min=1e-6)
            scores = torch.addmm(moving.square().sum(1) / 2, x, moving.T, alpha=-1)
            kinds = torch.searchsorted(labels, batch.y)
            least, nearest = _least(foreign.index_select(0, kinds).add_(scores), 1)
            margins = scores.sub_(least).div_(apart.index_select(0, nearest[:, 0])).add_(own.index_select(0, kinds))
            first, rivals = _least(margins, min(RIVALS, len(sites)))
        with torch.enable_grad():
            near = moving.index_select(0, nearest[:, 0])[:, None]
            normals = moving.index_select(0, rivals.flatten()).view(*rivals.shape, d) - near
            gaps = (normals * (near - x[:, None] + normals / 2)).sum(2)
            if box is not None:
                normals = normals * (sepbench.room(batch.x[:, None], normals.detach(), box) / usual_step).clamp(max=1)
            margins = (gaps / (sepbench.length(normals, dual) + 1e-3)).masked_fill(first.isinf(), math.inf)
            margin = -SOFTNESS * reach / 2 * (-2 * margins / (SOFTNESS * reach)).logsumexp(1, keepdim=True)
            optimiser.zero_grad()
            ((radii - margin) / (SOFTNESS * reach)).sigmoid().mean().backward()
        optimiser.step()
    return moving.detach() * spread + centre


def _least(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` least of each row, and their columns. It spoils `values`. On a CPU, NumPy finds them far sooner."""
    if not values.is_cpu:
        return values.topk(count, largest=False)
    least, columns = [], []
    for _ in range(count):
        columns.append(torch.from_numpy(values.numpy().argmin(1, keepdims=True)))
        least.append(values.gather(1, columns[-1]))
        values.scatter_(1, columns[-1], math.inf)
    return torch.cat(least, 1), torch.cat(columns, 1)
