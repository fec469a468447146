"""A task whose answers are known by hand: the label is the sign of the first feature."""

import torch

import sepbench


def line_task(n=200, d=2, box=None, gap=0.0):
    x = torch.rand(n, d, generator=torch.Generator().manual_seed(0)) * 2 - 1
    x[:, 0] += gap * x[:, 0].sign()
    data = sepbench.Split(x, sign(x))
    return sepbench.Task(data, data, data, x, ("left", "right"), box)


def sign(x):
    return (x[:, 0] > 0).long()


def sign_layer():
    """`sign` as a module, for which sepbench has its own proof."""
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[-1.0, 0], [1, 0]])
    return layer


def breakable(task, eps):
    return float((task.test.x[:, 0].abs() <= eps).double().mean())


def across(setting):
    """The optimal attack on `sign`."""

    def attack(target, x, y, eps):
        step = torch.zeros_like(x)
        step[:, 0] = eps * (1 - 2 * y)
        return x + step

    return attack


def idle(setting):
    """An attack that proposes nothing."""
    return lambda target, x, y, eps: torch.full_like(x, torch.nan)


def plain(setting):
    return sign


class Honest:
    """`sign` with its exact certificate, times `boast`."""

    def __init__(self, boast=1.0, alpha=0.0):
        self.boast, self.alpha = boast, alpha

    def __call__(self, x):
        return sign(x)

    def certify(self, x, y, threat):
        return sepbench.Certificate(x[:, 0].abs().double() * self.boast, self.alpha)


def score(defense=plain, attacks=(across,), task=None, eps=(0.1, 0.3), **options):
    task = task or line_task()
    return sepbench.benchmark(task, defense, model=sign, attacks=attacks, eps=eps, **options)


def flags(rows):
    """Every flag of `rows`, but the one that any bare function of labels gets."""
    return set(";".join(rows["flags"]).split(";")) - {"", "no-gradient-or-proof"}
