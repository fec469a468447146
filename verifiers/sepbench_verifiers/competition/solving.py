"""Decides one instance: attacks first, and then in turns with the verifier."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sepbench_verifiers.competition.answers import Answer
from sepbench_verifiers.competition.attack import attack
from sepbench_verifiers.competition.files import BadInstance, contents
from sepbench_verifiers.competition.network import Network
from sepbench_verifiers.competition.vnnlib import Property, read_property
from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.graph.graph import Unsupported
from sepbench_verifiers.methods.proofs import Proof
from sepbench_verifiers.methods.verifier import Verifier
from sepbench_verifiers.problems.problems import Proved, Refuted, Unknown
from sepbench_verifiers.proofs.files import digest, proof_file
from sepbench_verifiers.proofs.networks import part

NO_PROOF = "not replayable: the network has an operator that proofs do not cover, or the proof grew too large"
FIRST_PASSES = 24
"""Of the attack through the network, before the verifier starts."""
FIRST_TURN = 1.0
"""The verifier's first turn, in seconds. Each next one is three times as long."""
ATTACK_SHARE = 0.1
"""Of the time, from then on."""
CHECKED = 8
"""Random inputs at which the translation is held against onnxruntime."""


@dataclass(frozen=True)
class Judge:
    """onnxruntime, as the verifier's `Oracle`."""

    network: Network
    stated: Property

    def __call__(self, problem: Tensor, inputs: Tensor) -> Tensor:
        boxes = problem.cpu()
        moved = self._inside(boxes, inputs.cpu())
        met = [
            self.stated.conditions.met(self.network.original(x)[None], box[None])
            for box, x in zip(boxes, moved, strict=True)
        ]
        return moved.where(torch.cat([moved.new_zeros(0, dtype=torch.bool), *met])[:, None], math.nan).to(inputs.device)

    def answer(self, x: Tensor) -> Answer:
        return Answer("sat", x.tolist(), self.network.original(x.cpu())[: self.stated.outputs].tolist())

    def _inside(self, problem: Tensor, inputs: Tensor) -> Tensor:
        """The nearest inputs in the box that the network's own type can hold, wherever the box has one."""
        least, most = self.stated.least[problem], self.stated.most[problem]
        x = inputs.clamp(least, most).to(self.network.translation.dtype)
        x = x.where(x >= least, x.nextafter(x.new_tensor(math.inf)))
        x = x.where(x <= most, x.nextafter(x.new_tensor(-math.inf)))
        return x.double().where(x >= least, inputs.clamp(least, most))


def solve(
    network_path: Path, property_path: Path, deadline: float, *, device: str = "cpu", proofs: bool = False
) -> Answer:
    """`deadline` is on the clock of `time.monotonic`. Raises `BadInstance`."""
    stated = read_property(property_path)
    network = Network(network_path, stated, proofs=proofs)

    def unsat(found: Sequence[Proof | None]) -> Answer:
        if not proofs:
            return Answer("unsat")
        if any(each is None for each in found):
            return Answer("unsat", reason=NO_PROOF)
        parts = [part(each, x) for each, x in zip(found, stated.problems.regions.x.numpy(), strict=True) if each]
        digests = digest(contents(network_path)), digest(contents(property_path))
        return Answer("unsat", proof=proof_file(*digests, parts))

    if not len(stated.conditions):
        return unsat([])
    judge, passes = Judge(network, stated), attack(network.batched, stated)
    if found := _attacked(passes, judge, deadline, FIRST_PASSES):
        return found

    generator = torch.Generator().manual_seed(0)
    box = torch.randint(len(stated.least), (CHECKED,), generator=generator)
    shares = torch.rand(CHECKED, stated.least.shape[1], generator=generator, dtype=torch.float64)
    examples = torch.lerp(stated.least[box], stated.most[box], shares).to(network.translation.dtype)
    if not network.agrees(examples):
        return _attacked(passes, judge, deadline) or Answer(
            "unknown", reason="its translation disagrees with onnxruntime"
        )
    traced = network if device == "cpu" else Network(network_path, stated, proofs=proofs).to(device)
    try:
        graph = capture(traced, examples.to(device), scores=False)
    except Unsupported as reason:
        raise BadInstance(f"{network.name} is not supported: {reason}.") from None

    verifier, turn = Verifier(graph, stated.to(device).problems, judge, proofs=proofs), FIRST_TURN
    while (start := time.monotonic()) < deadline:
        # A last turn that would be short is joined to the one before.
        outcomes = verifier.run(deadline=start + turn if start + 2 * turn < deadline else deadline, until_refuted=True)
        if refuted := [each for each in outcomes if isinstance(each, Refuted)]:
            return judge.answer(refuted[0].counterexample)
        if len(proved := [each.proof for each in outcomes if isinstance(each, Proved)]) == len(outcomes):
            return unsat(proved)
        reasons = [each.reason for each in outcomes if isinstance(each, Unknown)]
        if all(reasons):
            return _attacked(passes, judge, deadline) or Answer("unknown", reason=reasons[0] or "")
        if found := _attacked(passes, judge, min(deadline, time.monotonic() + ATTACK_SHARE * turn)):
            return found
        turn *= 3
    return Answer("timeout")


def _attacked(
    passes: Iterator[tuple[Tensor, Tensor]], judge: Judge, deadline: float, most: float = math.inf
) -> Answer | None:
    while most > 0 and time.monotonic() < deadline:
        most -= 1
        for x in judge(*next(passes)):
            if not x.isnan().any():
                return judge.answer(x)
    return None
