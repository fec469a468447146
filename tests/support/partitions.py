"""Small hand-made settings for testing the partition defenses."""

import torch

import sepbench

REGISTRY = sepbench.Registry()
SIX = [f"{name}:scheme={scheme}" for name in ("cube", "ball-carving", "lipschitz") for scheme in "AB"]


def uniform(count, dimension, seed=0):
    return torch.rand(count, dimension, generator=torch.Generator().manual_seed(seed))


def wavy(x):
    """Three classes with curved boundaries in the unit cube."""
    return ((x[:, 0] + 0.15 * torch.sin(7 * x[:, 1:].sum(1))) * 3).floor().clamp(0, 2).long()


def defend(spec, data, base=wavy, *, eps=0.0, norm=2.0, box=None, oblivious=False, seed=0, classes=3, truth=None):
    """The classifier and its setting, with `data` as every split. `truth` labels it, by default as `base` does."""
    split = sepbench.Split(data, (truth or base)(data))
    threat = sepbench.Threat(norm, eps if isinstance(eps, tuple) else (eps,), oblivious)
    model, generator = sepbench.Model(base, classes), torch.Generator().manual_seed(seed)
    setting = sepbench.Setting(model, split, data, split, threat, box, classes, (data.shape[1],), generator)
    return REGISTRY.bind("defense", spec)(setting), setting
