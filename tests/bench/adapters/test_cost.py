import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import sepbench
from sepbench.contracts import model


def test_the_cost_is_torchs_own_count_and_a_little_for_activations():
    network = nn.Sequential(
        nn.Unflatten(1, (4, 8, 8)), nn.Conv2d(4, 8, 3, groups=2), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5)
    )
    base, x = sepbench.Model(network, 5), torch.zeros(1, 256)
    with FlopCounterMode(display=False) as counter:
        network(x)
    base(x)
    assert base.cost == counter.get_total_flops() + 288
    assert base.evaluations == 1


def test_wide_activations_shrink_the_batches_and_leave_the_gradient_as_it_was(monkeypatch):
    monkeypatch.setattr(model, "LARGEST", 300)
    monkeypatch.setattr(model, "KEPT", 500)
    network, sizes = nn.Sequential(nn.Linear(3, 100), nn.Tanh(), nn.Linear(100, 2)), []
    base, x = sepbench.Model(network, 2), torch.randn(11, 3, requires_grad=True)
    expected = network(x)
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert torch.equal(base(x), expected.argmax(1)) and max(sizes) == 3
    scores, before = base.logits(x), len(sizes)
    gradients = [torch.autograd.grad(each[:, 0].sum(), x)[0] for each in (scores, expected)]
    assert gradients[0] == pytest.approx(gradients[1], abs=1e-6)
    assert max(sizes) == 3 and base.evaluations == 22
    # Of six parts, only the last kept its activations. The others ran again.
    assert (base.rows, len(sizes) - before) == (2, 5)
