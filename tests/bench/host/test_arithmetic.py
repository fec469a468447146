"""Models answer by the sums that proofs allow for, whatever the caller has set."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sepbench
from sepbench.host.arithmetic import PresentSettings, plain_arithmetic
from sepbench.plugins.weights import fitter


def settings():
    return torch.backends.cudnn.enabled, torch._C._get_nnpack_enabled(), torch.get_float32_matmul_precision()


def test_a_model_answers_without_fast_convolutions_and_the_callers_settings_return():
    seen, x, before = [], torch.linspace(-1, 1, 8)[:, None], settings()

    def model(rows):
        seen.append(settings())
        return torch.cat([-rows, rows], 1)

    y = (x[:, 0] > 0).long()
    built = sepbench.build(sepbench.Task.from_arrays(x_test=x, y_test=y), model=model)
    for call in (lambda: sepbench.evaluate(model, x, y, eps=0.1, attacks="pgd"), lambda: built.predict(x)):
        call()
        assert seen[-1] == (False, False, "highest") and settings() == before


def test_training_keeps_cudnn():
    seen = []
    with plain_arithmetic():
        fitter({}, 0, torch.device("cpu"))(nn.Linear(1, 1), lambda _: seen.append(torch.backends.cudnn.enabled))
        assert seen == [True] and not torch.backends.cudnn.enabled


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_does_not_keep_the_settings_that_it_was_made_under():
    called, x = [], torch.rand(2, 2, 5, 5)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.append(func.__name__)
            return func(*args, **(kwargs or {}))

    layer = nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2).requires_grad_(False)
    traced, expected = torch.jit.trace(layer, x), layer(x)
    assert "aten::_convolution" in str(traced.inlined_graph)
    with Watching(), PresentSettings():
        answer = traced(x)
    assert torch.equal(answer, expected) and called == ["convolution.default"]
