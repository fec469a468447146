"""Writes proofs about a network. They are found on its ONNX file, which is what the checker reads."""

import math

from torch import Tensor

import sepbench
from sepbench_defenses.verifiers.reading import problems_of
from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.verifier import Verifier
from sepbench_verifiers.problems.problems import Proved
from sepbench_verifiers.proofs.files import digest, proof_file
from sepbench_verifiers.proofs.hinged import Hinged
from sepbench_verifiers.proofs.networks import part


def network_proofs(target: sepbench.Target, query: sepbench.Query) -> sepbench.Proofs:
    stored = sepbench.stored_network(target.model, query.x)
    if __name__ not in target.notes:
        target.notes[__name__] = _read(stored, query.x)
    network, name = target.notes[__name__], digest(stored.data)
    problems = problems_of(network, query, query.goals[0])
    verifier = Verifier(network, problems, lambda problem, inputs: inputs * math.nan, proofs=True)
    outcomes = verifier.run(query.budget, progress=lambda _: sepbench.checkpoint())
    files = [
        proof_file(name, "", [part(outcome.proof, x)]) if isinstance(outcome, Proved) and outcome.proof else None
        for outcome, x in zip(outcomes, problems.regions.x.numpy(force=True), strict=True)
    ]
    return sepbench.Proofs(stored, files)


def _read(stored: sepbench.StoredModel, x: Tensor) -> Network:
    import onnx

    module = Hinged(onnx.load_from_string(stored.data)).to(x.device)
    try:
        return Network.of(capture(lambda row: module(row)[module.outputs[0]], x))
    except Unsupported as reason:
        raise sepbench.NotApplicable(str(reason)) from None
