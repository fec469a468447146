"""Writes a partition's certificates out as proofs, which the checker replays."""

import torch

import sepbench
from sepbench_defenses.neighbours.windowed import Windowed
from sepbench_verifiers.cells import Cells
from sepbench_verifiers.methods.work import SECOND, finish, limited
from sepbench_verifiers.problems.norms import L2
from sepbench_verifiers.proofs.files import digest, packed, proof_file

WORK = 10 * SECOND
"""For one point."""


def proofs_of(cells: Cells, query: sepbench.Query) -> sepbench.Proofs:
    regions = query.regions(query.goals[-1])
    searches = (cells.prove(regions[at : at + 1], y, query.target) for at, y in enumerate(query.y.tolist()))
    files = [finish(limited(search, WORK), sepbench.checkpoint) for search in searches]
    return sepbench.Proofs(sepbench.StoredModel("cells", cells.file), files)


def windowed_proofs(rule: Windowed, query: sepbench.Query) -> sepbench.Proofs:
    """One case for each cell of a wrong label: the weights that the search finds, with a price of 1 on the ball."""
    if query.norm != L2 or query.rules.unit:
        raise sepbench.NotApplicable("cells behind a window have proofs only for a round ball in ℓ2")
    sites, window = rule.sites, torch.tensor([rule.window.low, rule.window.high], dtype=torch.float64)
    model = packed({"centres": sites.x, "labels": sites.y, "radius": None, "window": window})
    name, files = digest(model), list[bytes | None]()
    for at, eps in enumerate(query.goals[-1].split(1)):
        sepbench.checkpoint()
        own = sites.harmless(query.y[at : at + 1], query.target)[0]
        rivals = (~own).nonzero()[:, 0]
        none = torch.zeros_like(rivals)
        found = rule.shield(query.moves[at : at + 1], own.nonzero()[:, 0], none, rivals, eps * (1 + 1e-3))
        used, weights = found.weights > 0, found.weights
        part = {"cells": rivals, "feature": none - 1, "edge": none.double(), "ball": none.double() + 1}
        part |= {"own": weights.sum(1), "shields": used.sum(1), "shield": found.shields[used], "weight": weights[used]}
        files.append(proof_file(name, "", [part]) if (found.radius > eps).all() else None)
    return sepbench.Proofs(sepbench.StoredModel("cells", model), files)
