"""A program with few unstable ReLUs as a mixed-integer program (Tjeng et al. 2019), solved by HiGHS.

HiGHS leaves no multipliers from which its answer could be worked out again, so this proof rests on the solver. Rows
and variables are scaled to size 1, and every constraint is loosened by more than the solver's tolerances.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sepbench_verifiers.methods.hinges.program import Goals, Program
from sepbench_verifiers.methods.hinges.search import Search
from sepbench_verifiers.methods.judge import Judge
from sepbench_verifiers.methods.margins import Margins
from sepbench_verifiers.methods.propagation import Bounds
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.problems.norms import L1, LINF
from sepbench_verifiers.problems.problems import Proved

FEW = 48
"""Unstable ReLUs."""
SLACK = 1e-6
MOST_STEPS = 100
"""A whole feature with more steps counts as real, and is scaled to size 1 like the other unknowns."""
SMALLEST = 1e-8
"""HiGHS drops small entries without a word. Those below this are taken out first, and their rows loosened to match."""
NODE_WORK = 100
"""For one node of the solver's tree and each nonzero entry. The root costs as much as `ROOT` nodes."""
ROOT = 100


def solve_integer(budget: float, judge: Judge, bounds: Bounds, found: Margins) -> Steps[str]:
    """A `Searcher` in ℓ1 and ℓ∞. The solver cannot be paused, so it is told each problem's `budget`."""
    if bounds.regions.norm not in (L1, LINF) or not judge.network.is_piecewise_linear:
        return "the problem is not piecewise linear"
    low, high = bounds.neurons()
    if len(rows := (((low < 0) & (high > 0)).sum(1) <= FEW).nonzero()[:, 0]):
        search = Search(judge[rows], bounds[rows], found.of(judge.problems.conditions, rows))
        yield from search.start()
        yield from search.narrow()
        program, goals, pile, judge = search.program, search.goals, search.trees.pile, search.judge
        work = NODE_WORK * (1000 + sum(len(layer.weight.value) for layer in program.layers))
        for problem in judge.open.nonzero()[:, 0].tolist():
            left = int(budget / work)
            for goal in ((pile.owner == problem) & pile.unfinished).nonzero()[:, 0].tolist():
                safe, move, used = _solve(program, goals, goal, left - ROOT) if left > ROOT else (False, None, 0)
                left -= ROOT + used
                if move is not None:
                    case = goals.case[[goal]]
                    start = program.moves[torch.float64].centre[:, case]
                    inputs = program.inputs(case, start + torch.from_numpy(move[:, None]).to(start))
                    yield from judge.probe(pile.owner[[goal]], inputs)
                if not safe:
                    break
            else:
                judge.decide(problem, Proved())
            yield 0
    return "the mixed-integer program is too large"


def _solve(program: Program, goals: Goals, goal: int, nodes: int) -> tuple[bool, NDArray[np.float64] | None, int]:
    """Whether no input meets the goal's clause; if one may, the move to it; and the nodes that were used."""
    import highspy
    from scipy import sparse

    def array(values: torch.Tensor) -> NDArray[np.float64]:
        return np.asarray(values.cpu().numpy(), dtype=np.float64)

    case, d, count = int(goals.case[goal]), program.dimension, program.neurons
    region, whole = program.moves[torch.float64].regions[case : case + 1], program.bounds.regions.whole
    low, high = (array(end[:, case]) for end in program.ends)
    width = np.maximum(np.maximum(high, -low), 1e-30)
    low, high = low / width, high / width
    reach = float(region.eps) * (np.ones(d) if region.unit is None else array(region.unit[0]))
    centre = program.bounds.regions.x[program.cases.owner[case], program.moving]
    stepped = np.zeros(d, bool) if whole is None else array(whole[program.moving] & (centre % 1 == 0)) > 0
    stepped &= reach <= MOST_STEPS
    scale = np.where(stepped, 1.0, np.maximum(reach, 1e-30))
    # The unknowns are the move's positive and negative parts, in units of `scale`; then h and z, in units of `width`;
    # then whether each neuron is on.
    step, neuron = sparse.diags(scale), sparse.identity(count)
    unknowns = 2 * d + 3 * count
    to_variables = sparse.block_diag([sparse.hstack([step, -step]), sparse.diags(width, shape=(count, count))], "csr")
    to_variables.resize(d + count, unknowns)
    offset = np.concatenate([array(region.x[0]), np.zeros(count)])

    weight = sparse.csr_matrix((count, d + count))
    for layer in program.layers:
        rows, places = (layer.weight.row + layer.neurons.start).cpu().numpy(), layer.weight.column.cpu().numpy()
        weight += sparse.csr_matrix((array(layer.weight.value), (rows, places)), weight.shape)
    bias, error = (array(program.bias[:, 0]) + weight @ offset) / width, array(program.error[:, 0]) / width
    excess = array(goals.weight[..., goal])
    excess, constant = excess @ to_variables, array(goals.constant[:, goal]) + excess @ offset
    size = np.maximum(np.abs(excess).max(1), 1e-30)
    costs = np.pad(np.tile(scale / np.maximum(reach, 1e-30), 2), (0, 3 * count))
    constraints = [
        (excess / size[:, None], -np.inf, -constant / size + 10 * SLACK),
        (costs[None], -np.inf, np.inf if region.norm.is_box else 1),
    ]
    if count:
        h, z, on = (sparse.eye(count, unknowns, 2 * d + part * count) for part in range(3))
        below, above = np.minimum(low, 0), np.maximum(high, 0)
        constraints += [
            (z - sparse.diags(1 / width) @ weight @ to_variables, bias - error, bias + error),
            (h - z, 0, np.inf),
            (h - z - neuron.multiply(below) @ on, -np.inf, -below),
            (h - neuron.multiply(above) @ on, -np.inf, 0),
        ]
    room = array(torch.cat([region.high[0], -region.low[0]])).clip(0) / np.tile(scale, 2)
    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("mip_max_nodes", min(nodes, 2**30))
    columns = np.arange(unknowns, dtype=np.int32)
    solver.addVars(
        unknowns,
        np.concatenate([np.zeros(2 * d + count), low - SLACK, low > 0]),
        np.concatenate([room, above + SLACK, high + SLACK, high > 0] if count else [room]),
    )
    solver.changeColsCost(unknowns, columns, (excess / size[:, None]).sum(0))
    integer = np.concatenate([stepped, stepped, np.arange(3 * count) >= 2 * count])
    solver.changeColsIntegrality(unknowns, columns, integer.astype(np.uint8))
    for block, least, most in constraints:
        exact = sparse.csr_matrix(block, dtype=float)
        matrix = exact.multiply(abs(exact) > SMALLEST).tocsr()
        slack = SLACK + abs(exact - matrix) @ np.append(room, np.full(3 * count, 1 + SLACK))
        ends = (least - slack, most + slack)
        solver.addRows(matrix.shape[0], *ends, matrix.nnz, matrix.indptr, matrix.indices, matrix.data)
    solver.run()
    found = solver.getSolution()
    move = scale * np.subtract(found.col_value[:d], found.col_value[d : 2 * d]) if found.value_valid else None
    infeasible = solver.getModelStatus() == highspy.HighsModelStatus.kInfeasible
    return infeasible, move, max(0, solver.getInfo().mip_node_count)
