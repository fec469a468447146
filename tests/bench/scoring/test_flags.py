import torch

import sepbench
from sepbench.results.flags import MEANINGS
from support.line import Honest, across, idle, line_task, score, sign


def flags(rows):
    found = set(";".join(rows["flags"]).split(";")) - {""}
    assert found <= set(MEANINGS)
    return found


class Scored:
    def __init__(self, logits):
        self.logits = logits

    def __call__(self, x):
        return sign(x)


def margins(x):
    return torch.stack([-x[:, 0], x[:, 0]], 1)


def test_a_sound_model_has_no_flag():
    assert flags(score(lambda setting: Scored(margins), ["pgd", "random-search"])) == set()


def test_masked_gradients():
    rows = score(lambda setting: Scored(lambda x: margins(x.round())), [gradient_step, across])
    assert flags(rows) == {
        "zero-gradients",
        "no-gradient-or-proof",
        "black-box-beats-white-box",
        "unbounded-attack-fails",
    }


def gradient_step(setting):
    def attack(target, x, y, eps):
        x.requires_grad_()
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(target.logits(x), y), x)
        return x + eps * gradient.sign()

    return sepbench.Step("gradient", attack, access="gradient")


def test_an_exact_row_needs_no_doubts_about_its_attack():
    class Both(Honest):
        def logits(self, x):
            return margins(x.round())

    assert flags(score(lambda setting: Both(), [gradient_step, across])) == set()


def test_batch_statistics_are_flagged():
    assert flags(score(lambda setting: lambda x: sign(x - x.mean(0)), [idle])) == {
        "batch-dependent",
        "no-gradient-or-proof",
    }


def test_a_lucky_witness_against_a_random_classifier_does_not_end_the_attack():
    def noisy(setting):
        return lambda x: sign(x + 0.2 * torch.randn_like(x))

    task = line_task(gap=1.0)
    assert score(noisy, [across], task, eps=(1.4, 3)).adv_risk[1] > 0.999


def test_a_witness_that_does_not_hold_gives_way_to_one_at_a_larger_eps():
    task = line_task(gap=0.5)

    def fickle(setting):
        """Near its boundary, it changes its mind in a batch of 200."""
        return lambda x: sign(x).where((x[:, 0].abs() > 0.2) | (len(x) != len(task.test)), 1 - sign(x))

    def all_but_one(setting):
        def attack(target, x, y, eps):
            candidates = across(setting)(target, x, y, eps)
            candidates[: len(x) // 200] = torch.nan
            return candidates

        return attack

    rows = score(fickle, [all_but_one], task, eps=(1.0, 2.0))
    assert "witness-lost" in flags(rows)
    assert rows.adv_risk[1] == 1
