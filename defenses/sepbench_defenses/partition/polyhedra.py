"""Learns sites for the ℓ2 margin that the certificate measures, which `prototypes` only bounds. This project's own.

A rival site wins only where it beats every site of the right label, and that region is a polyhedron. The distance to
it is the distance to the best mixture of its faces, so a few sites together can shield a point that none shields alone.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import sepbench
from sepbench_defenses.models.precision import quick_dtype
from sepbench_defenses.neighbours.window import Window, best_moves
from sepbench_defenses.partition import prototypes

BATCH = 512
FACES, CANDIDATES, RIVALS = 4, 8, 2
"""For each point: the sites of its label that are mixed, the rivals that are looked at, and those that are pushed."""
RATE = 0.05
"""A site's typical step in one feature at the peak, in units of a feature's typical spread."""
SOFTNESS = 1.8
"""The width of the loss's step from certified to not, in the same units, or half the radius. It narrows by half."""
_REFRESH, _SWEEPS, _CLUSTERINGS = 50, 3, 3


@torch.no_grad()
def learn_shields(
    sites: sepbench.Split,
    data: sepbench.Split,
    batches: Iterator[sepbench.Split],
    radius: float,
    box: sepbench.Box | None,
    epochs: int,
    window: Window,
) -> Tensor:
    """(m, d) sites that raise a smoothed share of `data` with a margin above `radius`. They start as k-means.

    `sites` and `data` are as seen through the `window`, and `batches` are not.
    """
    centre, spread = data.x.mean(0), float(data.x[:4096].var(0, correction=0).mean().sqrt()) or 1.0
    labels, moving = sites.y.unique(), _clustered(sites, data) - centre
    members = torch.nn.utils.rnn.pad_sequence([(sites.y == label).nonzero()[:, 0] for label in labels], True, -1)
    members = members.where(members >= 0, members[:, :1])
    usual, dtype = centre.new_zeros(len(moving)), quick_dtype(data.x)
    steps = max(prototypes.LEAST_STEPS, epochs * len(data) // BATCH) if len(labels) > 1 else 0
    for step, batch in zip(range(steps), batches, strict=False):
        sepbench.checkpoint()
        progress = (step + 0.5) / steps
        softness = min(SOFTNESS * spread, radius / 2) * (1 - progress / 2)
        if step % _REFRESH == 0:
            apart = torch.cdist(moving, moving).clamp_(min=1e-3 * spread)
        x, halves = window(batch.x) - centre, moving.norm(dim=1).square() / 2
        scores = (x.to(dtype) @ moving.to(dtype).T).float().sub_(halves)
        own = members[torch.searchsorted(labels, batch.y)]
        rows, chosen, shares = _contests(scores, own, apart, radius + 2.5 * softness)
        if not len(rows):
            continue
        x, inputs = x[rows, None], batch.x[rows, None]
        normals = embedding_bag(chosen.flatten(0, 1), moving, per_sample_weights=shares.flatten(0, 1), mode="sum")
        normals = normals.view(len(rows), -1, len(centre))
        gaps = (halves[chosen] * shares).sum(2) - torch.linalg.vecdot(normals, x)
        margins, moves, slopes = margins_near(radius, normals, gaps, inputs, box, window)
        # The loss is a sigmoid of the soft least margin. A score's gradient in its site is the input less the site.
        nearness = -2 * margins / softness
        lost = (radius / softness + nearness.logsumexp(1, keepdim=True) / 2).sigmoid()
        pulls = shares * (lost * (1 - lost) * nearness.softmax(1) / slopes)[..., None]
        gradient = _towards(moves.add_(x).flatten(0, 1), moving, chosen.flatten(0, 1), pulls.flatten(0, 1))
        # One step size for each site: Adam's, one for each feature, magnifies those that seldom vary, and overfits.
        usual.lerp_(gradient.norm(dim=1).square() / len(centre), max(0.01, 1 / (step + 1)))
        rate = RATE * spread * min(20 * progress, 1 - progress)
        moving.addcmul_(gradient, (usual + 1e-12).rsqrt()[:, None], value=-rate)
    return moving + centre


def _clustered(sites: sepbench.Split, data: sepbench.Split) -> Tensor:
    """A few rounds of Lloyd's algorithm within each label."""
    means = sites.x.clone()
    for label in sites.y.unique():
        points, own = data.x[data.y == label], means[sites.y == label]
        for _ in range(_CLUSTERINGS):
            cell = torch.cdist(points, own).argmin(1)
            own = own.index_add(0, cell, points) / (cell.bincount(minlength=len(own))[:, None] + 1)
        means[sites.y == label] = own
    return means


def _contests(scores: Tensor, own: Tensor, apart: Tensor, reach: float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows with a rival within `reach`, and for each of them (rivals, 1 + faces) sites with their shares.

    A rival comes first, with a share of 1. The shares of the sites of `own` that follow it add up to −1.
    """
    best, which = scores.gather(1, own).topk(min(FACES, own.shape[1]))
    faces, others = own.gather(1, which), scores.shape[1] - own.shape[1]
    bisectors = (best[:, :1] - scores.scatter_(1, own, -math.inf)).div_(apart.index_select(0, faces[:, 0]))
    nearest, rivals = bisectors.topk(min(CANDIDATES, others), largest=False)
    rows = (nearest[:, 0] < reach).nonzero()[:, 0]
    faces, rivals = faces[rows].T[..., None], rivals[rows]
    sides = apart[faces, rivals].square()
    products = (sides[:, None] + sides - apart[faces[:, None], faces].square()) / 2
    mixture, distances = best_mixture(products, best[rows].T[..., None] - scores[rows[:, None], rivals])
    pushed = distances.topk(min(RIVALS, others), largest=False).indices.expand(1 + len(faces), -1, -1)
    chosen = torch.cat([rivals[None], faces.expand_as(mixture)]).gather(2, pushed)
    shares = torch.cat([torch.ones_like(mixture[:1]), -mixture]).gather(2, pushed)
    return rows, chosen.permute(1, 2, 0), shares.permute(1, 2, 0)


def best_mixture(products: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
    """For the polyhedron of k faces aᵢ·δ ≥ `gaps`ᵢ: the mixture of them that is farthest from 0, and its distance.

    `products` (k, k, ...) holds aᵢ·aⱼ. It is coordinate ascent on the dual. Inside the polyhedron, face 0 counts alone.
    """
    products, weights, unmet = products.contiguous(), torch.zeros_like(gaps), gaps.clone()
    for face in list(range(len(gaps))) * _SWEEPS:
        change = torch.maximum(unmet[face] / products[face, face], -weights[face])
        weights[face] += change
        unmet.addcmul_(products[face], change, value=-1)
    weights[0] += 1e-9
    weights /= weights.sum(0)
    return weights, (weights * gaps).sum(0) / ((products * weights).sum(1) * weights).sum(0).clamp(min=1e-20).sqrt()


def margins_near(
    radius: float, normals: Tensor, gaps: Tensor, x: Tensor, box: sepbench.Box | None, window: Window
) -> tuple[Tensor, Tensor, Tensor]:
    """The distance from `x` to each face normal·v ≥ gap, by a tangent taken near `radius`. v is the move that is seen.

    With it come the v of the steepest step of about that length, and what a unit more of length would add to normal·v.
    """
    places = (x, *map(window, (x, *sepbench.limits(x, box))))
    scale = 1.5 * radius / normals.norm(dim=-1, keepdim=True).clamp(min=1e-9)
    lengths = best_moves(normals * scale, *places)[1].sqrt()
    scale *= radius / lengths.clamp(min=radius / 3)[..., None]
    moves, costs = best_moves(normals * scale, *places)
    slopes = costs.sqrt().clamp(min=radius / 10) / scale[..., 0]
    return costs.sqrt() + (gaps - torch.linalg.vecdot(normals, moves)) / slopes, moves, slopes


def _towards(inputs: Tensor, sites: Tensor, chosen: Tensor, pulls: Tensor) -> Tensor:
    """(m, d): for each site, the sum of pull × (input − site) over the `inputs` that have `chosen` it."""
    used = pulls.flatten().nonzero()[:, 0]
    numbers, order = chosen.flatten()[used].sort(stable=True)
    used, starts = used[order], torch.searchsorted(numbers, torch.arange(len(sites), device=sites.device))
    weights = pulls.flatten()[used]
    sums = embedding_bag(used // chosen.shape[1], inputs, starts, per_sample_weights=weights, mode="sum")
    return sums.addcmul_(sites, torch.zeros_like(sites[:, 0]).index_add_(0, numbers, weights)[:, None], value=-1)
