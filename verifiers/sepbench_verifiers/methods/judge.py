"""Keeps the outcomes of some problems, and tries the inputs at which a search suspects a counterexample."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepbench_verifiers.methods.margins import first_least
from sepbench_verifiers.methods.network import Network
from sepbench_verifiers.methods.proofs import Proof
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.problems.problems import Oracle, Outcome, Problems, Proved, Refuted

NEARLY = 1e-4
"""The oracle is asked where the graph misses the condition by less than this share of its outputs."""


@dataclass(frozen=True, eq=False)
class Judge:
    """Its `problems` are the rows `place` of a batch. `outcomes`, `undecided` and `refuted` are the whole batch's."""

    network: Network
    problems: Problems
    oracle: Oracle
    proofs: bool
    place: Tensor
    outcomes: list[Outcome[Proof]]
    undecided: Tensor
    refuted: list[int]

    def __getitem__(self, rows: Tensor) -> "Judge":
        return replace(self, problems=self.problems[rows], place=self.place[rows])

    @property
    def open(self) -> Tensor:
        return self.undecided[self.place]

    def decide(self, problem: int, outcome: Proved[Proof] | Refuted) -> None:
        if self.undecided[at := int(self.place[problem])]:
            self.outcomes[at], self.undecided[at] = outcome, False
            self.refuted.extend([at] * isinstance(outcome, Refuted))

    def probe(self, problem: Tensor, inputs: Tensor) -> Steps[None]:
        """Try `inputs` (k, d), each near the region of its `problem`."""
        if not len(problem):
            return
        regions = self.problems.regions[problem]
        move = (inputs - regions.x).nan_to_num()
        move = move * (regions.eps / regions.length(move)).nan_to_num(1.0).clamp(max=1)[:, None]
        inputs = regions.x + move.clamp(regions.low, regions.high)
        if regions.whole is not None:
            inputs = inputs.round().where(regions.whole, inputs)
        outputs = self.network.graph(inputs)
        margin = self.problems.conditions.margin(outputs, problem) - NEARLY * outputs.abs().amax(1)
        best = first_least(margin, problem, len(self.place))
        if len(best := best[margin[best] <= 0]):
            found = self.oracle(self.place[problem[best]], inputs[best])
            for at in torch.nonzero(~found[:, 0].isnan())[:, 0].tolist():
                self.decide(int(problem[best[at]]), Refuted(found[at]))
        yield 2e5 + 2e4 * self.network.last + len(problem) * self.network.row_work[self.network.last]
