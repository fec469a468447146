import math

import pytest
import torch

import sepbench
from sepbench_defenses.models import intervals, layers, precision


@pytest.mark.parametrize("least_features", [1, 1000])
def test_training_gives_a_float32_network_that_intervals_prove(least_features, monkeypatch):
    monkeypatch.setattr(precision, "LEAST_FEATURES", least_features)
    built = sepbench.build("digits", model="stepnet:eps=0.1,levels=2,width=8,epochs=12")
    network, test = built.setting.base.source, built.task.test
    assert {each.dtype for each in network.state_dict().values()} == {torch.float32}
    bounds = intervals.worst_logits(network, test.x, test.y, 0.1, math.inf, built.task.box)
    assert (bounds.amax(1) <= 0).double().mean() > 0.5
    signs = torch.randn(5, *test.x.shape, generator=torch.Generator().manual_seed(0)).sign()
    for scores in map(network, (test.x + 0.1 * signs).clamp(0, 1)):
        assert (scores - scores.gather(1, test.y[:, None]) <= bounds + 1e-4).all()


@pytest.mark.parametrize("shape", [(6, 3), (6, 3, 4, 5)])
def test_centring_gives_each_channel_its_bias_and_tracks_what_it_took(shape):
    x, centre = torch.rand(shape, generator=torch.Generator().manual_seed(0)), layers.Centre(3)
    centre.bias.data = torch.tensor([1.0, 2, 3])
    mean = x.mean([0, *range(2, x.ndim)])
    for _ in range(400):
        centred = centre(x)
    assert torch.allclose(centred, x + (centre.bias - mean).view(-1, *[1] * (x.ndim - 2)), atol=1e-6)
    assert torch.allclose(centre.mean, mean, atol=1e-3)


@pytest.mark.parametrize(("dataset", "message"), [("digits", "finite range of more than 1.05"), ("iris", "images")])
def test_data_that_has_no_room_for_steps_is_refused(dataset, message):
    with pytest.raises(sepbench.InputError, match=message):
        sepbench.benchmark(dataset, model="stepnet:eps=0.5", eps=0.1, points=5)
