"""A program with few unstable ReLUs as a mixed-integer program (Tjeng et al. 2019), solved by HiGHS.

HiGHS leaves no multipliers from which its answer could be worked out again, so this proof rests on the solver. Rows
and variables are scaled to size 1, and every constraint is loosened by more than the solver's tolerances.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sepbench_defenses.verifiers.search.program import Goals, Program
from sepbench_defenses.verifiers.search.search import Search, Waiting
from sepbench_defenses.verifiers.search.tightening import tightened

FEW = 48
"""Unstable ReLUs."""
SLACK = 1e-6
NODE_WORK = 100
"""For one node of the solver's tree and each nonzero entry. The root costs as much as `ROOT` nodes."""
ROOT = 100


def solve_integer(search: Search, program: Program, goals: Goals, roots: Waiting) -> None:
    """Decide each domain's goal on its whole region, in ℓ1 or ℓ∞."""
    domains = roots.domains
    program = tightened(search, program, domains.has_cuts)
    work = NODE_WORK * (1000 + sum(len(layer.weight.value) for layer in program.layers))
    for goal, owner in zip(domains.goal.tolist(), goals.owner[domains.goal].tolist(), strict=True):
        nodes = int(search.left[owner] / work) - ROOT
        if not search.alive[owner] or nodes < 1:
            search.alive[owner] = False
            continue
        safe, step, used = _solve(program, goals, goal, owner, nodes)
        search.left[owner] -= work * (ROOT + used)
        search.alive[owner] = safe
        if step is not None:
            owners = goals.owner[[goal]]
            search.probe(owners, program.regions.x[owners] + torch.from_numpy(step).to(owners.device))


def _solve(
    program: Program, goals: Goals, goal: int, owner: int, nodes: int
) -> tuple[bool, NDArray[np.float64] | None, int]:
    """Whether the goal is positive; if not, the step to a point where it is not; and the nodes that were used."""
    import highspy
    from scipy import sparse

    def array(values: torch.Tensor) -> NDArray[np.float64]:
        return np.asarray(values.cpu().numpy(), dtype=np.float64)

    regions, d, count = program.regions, program.dimension, program.neurons
    low, high = array(program.low[:, owner]), array(program.high[:, owner])
    width = np.maximum(np.maximum(high, -low), 1e-30)
    low, high = low / width, high / width
    # The unknowns are the step's positive and negative parts, in units of ε; then h and z, in units of `width`; then
    # whether each neuron is on.
    step, neuron = sparse.identity(d), sparse.identity(count)
    unknowns = 2 * d + 3 * count
    to_variables = sparse.block_diag([sparse.hstack([step, -step]) * regions.eps, sparse.diags(width)], "csr")
    to_variables.resize(d + count, unknowns)
    offset = np.concatenate([array(regions.x[owner] - program.origin), np.zeros(count)])
    h, z, on = (sparse.eye(count, unknowns, 2 * d + part * count) for part in range(3))

    weight = sparse.csr_matrix((count, d + count))
    for layer in program.layers:
        rows, places = (layer.weight.row + layer.neurons.start).cpu().numpy(), layer.weight.column.cpu().numpy()
        weight += sparse.csr_matrix((array(layer.weight.value), (rows, places)), weight.shape)
    bias, error = (array(program.bias[:, 0]) + weight @ offset) / width, array(program.error[:, 0]) / width
    margin = array(goals.weight[:, goal])
    objective, constant = margin @ to_variables, float(goals.constant[goal]) + margin @ offset
    size = max(np.abs(objective).max(), 1e-30)
    below, above = np.minimum(low, 0), np.maximum(high, 0)
    constraints = [
        (z - sparse.diags(1 / width) @ weight @ to_variables, bias - error, bias + error),
        (h - z, 0, np.inf),
        (h - z - neuron.multiply(below) @ on, -np.inf, -below),
        (h - neuron.multiply(above) @ on, -np.inf, 0),
        (objective[None] / size, -np.inf, -constant / size + 10 * SLACK),
        (np.arange(unknowns)[None] < 2 * d, -np.inf, 1 if regions.norm == 1 else np.inf),
    ]
    room = array(torch.cat([regions.high[owner], -regions.low[owner]])) / regions.eps
    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("mip_max_nodes", min(nodes, 2**30))
    columns = np.arange(unknowns, dtype=np.int32)
    solver.addVars(
        unknowns,
        np.concatenate([np.zeros(2 * d + count), low - SLACK, low > 0]),
        np.concatenate([room, above + SLACK, high + SLACK, high > 0]),
    )
    solver.changeColsCost(unknowns, columns, objective / size)
    solver.changeColsIntegrality(unknowns, columns, (columns >= unknowns - count).astype(np.uint8))
    for block, least, most in constraints:
        matrix = sparse.csr_matrix(block, dtype=float)
        ends = (np.full(matrix.shape[0], end) for end in (least - SLACK, most + SLACK))
        solver.addRows(matrix.shape[0], *ends, matrix.nnz, matrix.indptr, matrix.indices, matrix.data)
    solver.run()
    found = solver.getSolution()
    point = regions.eps * np.subtract(found.col_value[:d], found.col_value[d : 2 * d]) if found.value_valid else None
    return (
        solver.getModelStatus() == highspy.HighsModelStatus.kInfeasible,
        point,
        max(0, solver.getInfo().mip_node_count),
    )
