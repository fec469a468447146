"""The methods' proofs about networks, as parts of a proof file."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sepbench_verifiers.methods.proofs import Array, Boxes, Branches, Leaves, Passes, Proof


def part(proof: Proof, centre: Array) -> dict[str, Any]:
    """The proof of one problem, whose region has the `centre` (d,)."""
    return _inputs(proof, centre) if isinstance(proof, Boxes) else _neurons(proof)


def _inputs(proof: Boxes, centre: Array) -> dict[str, Any]:
    order = np.argsort(proof.node, kind="stable")
    _, first, lines = np.unique(proof.node[order], return_index=True, return_inverse=True)
    return {
        "splits": "inputs",
        "variable": _small(proof.feature),
        "point": np.where(proof.feature >= 0, centre[proof.feature] + proof.point, 0),
        "child": _small(proof.child),
        "node": _small(proof.node[order]),
        "clause": _small(proof.clause[order]),
        "rows": proof.rows[order],
        "lines": _small(lines),
        **_lines(proof.slopes[order[first]]),
    }


def _lines(slopes: Array | None) -> dict[str, Array]:
    if slopes is None or slopes.dtype == np.uint8:
        return {} if slopes is None else {"alpha": slopes}
    return {"below": slopes[..., 0, :], "above": slopes[..., 1, :]}


def _neurons(proof: Branches) -> dict[str, Any]:
    programs: dict[tuple[int, int], int] = {}
    steps = list(_steps(proof, programs))
    roles = np.zeros((len(proof.reductions), len(proof.low)), np.int8)
    for row, reduction in zip(roles, proof.reductions, strict=True):
        row[reduction.neuron] = np.where(reduction.flipped, -1, 1)
    return {
        "splits": "neurons",
        "low": proof.low,
        "high": proof.high,
        "clause": _small(proof.plain),
        "rows": proof.plain_rows,
        "variable": _small(proof.neuron),
        "point": np.zeros(len(proof.neuron), np.float32) if proof.point is None else proof.point,
        "child": _small(proof.child),
        "leaf": _small(proof.leaf),
        "closed": _small(proof.clause),
        "root": _small(proof.root),
        "programs": [{"case": case, "roles": roles[reduction]} for reduction, case in programs],
        "steps": steps,
        **_lines(proof.slopes),
    }


def _steps(proof: Branches, programs: dict[tuple[int, int], int]) -> Iterator[dict[str, Any]]:
    """Cases and batches in the order of their finding. A program is reduced in the first case that allows it."""
    ranges = [np.stack([proof.low, -proof.high]).astype(float)]
    for batch in proof.leaves:
        for case in proof.cases[len(ranges) - 1 : batch.case]:
            ranges.append(ends := ranges[case.parent].copy())
            np.maximum.at(ends, ((case.sign < 0).astype(int), case.neuron), case.value)
            claims = {"root": _small(case.root), "goal": _small(case.neuron), "sign": _small(case.sign)}
            yield {"case": case.parent, "clause": case.clause, "bound": case.value, **claims}
        first, kept = batch.case, proof.reductions[batch.reduction].neuron
        while first and np.delete(ranges[proof.cases[first - 1].parent].max(0) >= 0, kept).all():
            first = proof.cases[first - 1].parent
        program = programs.setdefault((batch.reduction, first), len(programs))
        yield {"case": batch.case, "program": program, **_leaves(batch, kept)}


def _leaves(batch: Leaves | Passes, kept: Array) -> dict[str, Any]:
    """The format has the neurons in the network's order."""
    step = {
        "clause": _small(batch.clause),
        "rows": batch.rows,
        "goal": _small(batch.objective),
        "sign": _small(np.where(batch.objective >= 0, batch.sign, 0)),
        "assumed": _small(np.column_stack([batch.splits[:, 0], kept[batch.splits[:, 1]], batch.splits[:, 2]])),
    }
    if isinstance(batch, Passes):
        return step | {"nu": batch.nu, "at": batch.at, "beta_at": np.zeros((0, 2), np.int16), "beta": batch.at[:0]}
    order = np.argsort(kept[: batch.slopes.shape[1]])
    step |= {
        "alpha": batch.slopes[:, order],
        "beta_at": _small(np.column_stack([batch.beta_at[:, 0], kept[batch.beta_at[:, 1]]])),
        "beta": batch.beta,
        "at": np.zeros(len(batch.splits), np.int8),
    }
    if batch.shares.size:
        inputs = batch.aims.shape[1] - len(order)
        step |= {"share": batch.shares[:, order], "aim": batch.aims[:, np.append(np.arange(inputs), inputs + order)]}
    return step


def _small(numbers: Array) -> Array:
    return numbers.astype(np.int16 if np.abs(numbers).max(initial=0) < 2**15 else np.int32)
