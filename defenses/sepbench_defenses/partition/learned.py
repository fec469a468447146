"""Learns the cells of `voronoi` from the base model's answers."""

from dataclasses import replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

import sepbench
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.neighbours.window import OPEN, Window
from sepbench_defenses.partition import polyhedra
from sepbench_defenses.partition.assembly import Electorate
from sepbench_defenses.partition.prototypes import BATCH, jittered_batches, learn_sites, seed_sites, warped
from sepbench_defenses.partition.voronoi import VoronoiCells

CELLS, EPOCHS = 1000, 15
Margin: TypeAlias = Literal["bisector", "polyhedron"]


def learn_cells(
    setting: sepbench.Setting,
    electorate: Electorate,
    cells: int = CELLS,
    epochs: int = EPOCHS,
    radius: float | sepbench.Auto = "auto",
    jitter: float = 0.0,
    warp: float = 0.0,
    margin: Margin = "bisector",
    window: Window = OPEN,
) -> VoronoiCells:
    """Cells learned from the unlabeled sample as the base model labels it, for margins of `radius` or the run's ε.

    The sites are kept with the results, since training rounds differently on another machine.
    """
    if warp and len(setting.shape) < 2:
        raise sepbench.InputError("warp: only images can be bent. Use jitter.")
    points, labels = electorate.voters.points, electorate.voters.labels
    x = torch.from_numpy(points).to(setting.device)
    data = sepbench.Split(x, setting.base(x) if labels is None else torch.from_numpy(labels).to(setting.device))
    generator = sepbench.generator_for("sites", electorate.seed)
    seen = data if window.open else sepbench.Split(window(x), data.y)
    start = seed_sites(seen, cells, generator)
    threat = setting.threat if radius == "auto" else replace(setting.threat, eps=(radius,))
    holder = nn.ParameterDict({"sites": nn.Parameter(start.x.clone(), requires_grad=False)})

    def train(_: torch.Generator) -> None:
        size = BATCH if margin == "bisector" else polyhedra.BATCH
        batches = jittered_batches(data, jitter, setting.box, generator, size)
        if warp:
            batches = warped(batches, setting.shape, warp, setting.box, generator)
        if margin == "bisector":
            holder["sites"].copy_(learn_sites(start, data, batches, threat, setting.box, epochs))
        else:
            sites = polyhedra.learn_shields(start, seen, batches, max(threat.eps), setting.box, epochs, window)
            holder["sites"].copy_(sites)

    setting.fit(holder, train)
    kept = _without_outvoted(sepbench.Split(holder["sites"], start.y), seen)
    return VoronoiCells.around(kept.cpu().numpy(), points, window)


def _without_outvoted(sites: sepbench.Split, data: sepbench.Split) -> Tensor:
    """The sites whose cells do not favour another label than they were learned for.

    Such a cell would change sides in the vote, and cut the margins of all the points around it.
    """
    kept = torch.arange(len(sites), device=sites.y.device)
    cell, moved = torch.empty_like(data.y), torch.ones_like(data.y, dtype=torch.bool)
    width = int(data.y.max()) - sepbench.ABSTAIN + 1
    while True:
        cell[moved] = Sites(sites.x[kept].double(), kept, 2.0)(data.x[moved])
        votes = (cell * width + data.y - sepbench.ABSTAIN).bincount(minlength=len(sites) * width).view(-1, width)
        outvoted = (votes.argmax(1) + sepbench.ABSTAIN != sites.y) & votes.any(1)
        moved = outvoted[cell]
        if not moved.any() or moved.all():
            return sites.x[kept]
        kept = kept[~outvoted[kept]]
