"""The Lipschitz network, held against its Jacobians and against the best possible classifier."""

from statistics import NormalDist

import pytest
import torch

import sepbench
from sepbench_defenses.models import lipschitz
from support.baselines import blobs


@pytest.mark.parametrize("d", [3, 40])
def test_the_hidden_layers_keep_the_length_of_every_gradient(d):
    built = sepbench.build(blobs(d), model="lipnet:width=9,epochs=40")
    network = built.setting.base.source
    for x in built.task.test.x[:5]:
        jacobian = torch.autograd.functional.jacobian(network[1:-1], network[0](x)[None])[0, :, 0]
        assert torch.linalg.svdvals(jacobian) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (300, 5000)])
def test_the_verifier_certifies_nearly_all_that_two_gaussians_allow(scale, shift):
    y = torch.arange(2000) % 2
    x = torch.randn(2000, 8, generator=torch.Generator().manual_seed(0))
    x[:, 0] += 4 * y - 2
    task = sepbench.Task.from_arrays(x * scale + shift, y)
    model = f"lipnet:radius={scale},depth=2,epochs=30"
    row = sepbench.benchmark(task, eps=scale, model=model, attacks="midpoints", verifiers="auto:effort=0.01").iloc[0]
    assert row.adv_risk_certified == pytest.approx(NormalDist().cdf(-1), abs=0.05)
    assert not isinstance(sepbench.build(task, model="lipnet:epochs=1").setting.base.source, sepbench.Certifier)


def test_the_usual_radius_skips_twins_and_survives_a_single_class():
    x = torch.tensor([[0.0], [0.0], [10.0], [10.0]])
    assert lipschitz.usual_radius(sepbench.Split(x, torch.tensor([0, 1, 0, 1]))) == pytest.approx(2)
    assert lipschitz.usual_radius(sepbench.Split(x, torch.zeros(4, dtype=torch.int64))) > 0
