"""Writes a partition's certificates out as proofs, which the checker replays."""

import sepbench
from sepbench_verifiers.cells import Cells
from sepbench_verifiers.methods.work import SECOND, finish, limited

WORK = 10 * SECOND
"""For one point."""


def proofs_of(cells: Cells, query: sepbench.Query) -> sepbench.Proofs:
    regions = query.regions(query.goals[-1])
    searches = (cells.prove(regions[at : at + 1], y, query.target) for at, y in enumerate(query.y.tolist()))
    files = [finish(limited(search, WORK), sepbench.checkpoint) for search in searches]
    return sepbench.Proofs(sepbench.StoredModel("cells", cells.file), files)
