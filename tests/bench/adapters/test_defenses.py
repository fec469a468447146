"""A defense may return a module of scores."""

import pytest
import torch
from torch import nn

import sepbench
from sepbench.adapters.defenses import adapt_defense
from support import kinds

X = kinds.CENTRE + 0.3 * torch.randn(60, 1, 2, 2, generator=torch.Generator().manual_seed(0))
TASK = sepbench.Task.from_arrays(X, kinds.rule(X), box="none")


@pytest.fixture(scope="module")
def setting():
    return sepbench.build(TASK, model=sepbench.Model(kinds.layer(), 2)).setting


def test_it_is_attacked_with_its_own_gradients():
    """The base model's gradients point the other way."""
    rows = sepbench.benchmark(
        TASK, lambda setting: kinds.Convolution(), model=sepbench.Model(kinds.layer(-1), 2), eps=0.2, attacks="pgd"
    )
    margins = ((TASK.test.x - kinds.CENTRE) @ torch.from_numpy(kinds.W)).abs() / 2.75**0.5
    assert (rows.risk[0], rows.adv_risk[0]) == (0, pytest.approx(float((margins <= 0.2).double().mean())))


def test_it_keeps_its_protocols(setting):
    class Tuned(kinds.Net):
        def chosen(self):
            return {"width": 3}

        def redraw(self, generator):
            return kinds.Net()

    defense = adapt_defense(Tuned(), setting)
    assert isinstance(defense, sepbench.Tuned) and defense.chosen() == {"width": 3}
    assert torch.equal(defense.redraw(setting.generator)(TASK.test.x), TASK.test.y)


def test_a_module_of_labels_is_left_as_it_is(setting):
    module = kinds.Net(lambda f, x: f(x).argmax(1))
    assert adapt_defense(module, setting) is module and module.training


def test_the_wrong_number_of_scores_is_the_plugins_fault(setting):
    with pytest.raises(sepbench.PluginError, match="scores 5 classes"):
        adapt_defense(nn.Linear(4, 5), setting)
