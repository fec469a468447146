"""Each operator, in a network of which two inputs move, against the module's own values on a grid. No attack runs."""

import contextlib
import math

import pytest
import torch

from sepbench_verifiers.graph.capture import capture
from sepbench_verifiers.methods import verifier
from sepbench_verifiers.methods.work import SECOND
from sepbench_verifiers.problems.conditions import Conditions, Inequality
from sepbench_verifiers.problems.problems import Problems, Proved
from sepbench_verifiers.problems.regions import Regions
from support.architectures import ARCHITECTURES, architecture

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
CENTRE, NORMS = torch.tensor([[0.3, -0.4, 0.5]], dtype=torch.float64), (1, 2, math.inf)


def proved(name, norm, eps, shares, budget):
    """For each share of the output's spread: whether it is proved to stay above its least on the grid, plus that."""
    module, steps = architecture(name), torch.linspace(-1, 1, 41).double()
    moves = torch.cartesian_prod(steps, steps, torch.zeros(1).double())
    moves *= eps * (1 - 1e-5) / moves.norm(norm, 1, keepdim=True).clamp(min=1)
    values = module((CENTRE + moves).float())[:, 0].double()
    limits = [float(values.min() + share * (values.max() - values.min())) for share in shares]
    reach = torch.tensor([eps, eps, 0]).double()
    regions = Regions.around(CENTRE.expand(len(limits), -1), eps, norm, CENTRE - reach, CENTRE + reach)
    problems = Problems(regions, Conditions.of([[[Inequality({0: 1.0}, limit)]] for limit in limits]))
    search = verifier.Verifier(capture(module, CENTRE.float()), problems, lambda problem, x: x * math.nan)

    def enough(outcomes):
        if isinstance(outcomes[0], Proved):
            raise TimeoutError

    # The first claim is the only true one. The others get as much work as it takes.
    with contextlib.suppress(TimeoutError):
        search.run(budget, progress=enough)
    return [isinstance(each, Proved) for each in search.outcomes]


@pytest.mark.parametrize(("name", "norm"), [(name, NORMS[at % 3]) for at, name in enumerate(ARCHITECTURES)])
def test_what_holds_on_a_grid_with_a_twentieth_to_spare_is_proved_and_what_fails_there_is_not(name, norm):
    assert proved(name, norm, 0.3, (-0.05, 0.0), 4 * SECOND) == [True, False]


@pytest.mark.parametrize("name", ["gelu", "sine", "product", "softmax", "layer norm", "cells"])
def test_so_it_is_where_only_the_ranges_of_operators_are_cut(name, monkeypatch):
    monkeypatch.setattr(verifier, "SEVERAL", 0)
    assert proved(name, math.inf, 0.3, (-0.02, 0.0), SECOND) == [True, False]
