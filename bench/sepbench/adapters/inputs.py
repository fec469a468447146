"""The ways in which flat features can be laid before a model, likeliest first."""

import math
from collections.abc import Iterator

from torch import nn

from sepbench.adapters.layers import Permute, Rescale, Select
from sepbench.adapters.probe import Probe

Layers = list[nn.Module]


def own_units(probe: Probe) -> Layers:
    """From features to the values that the user gave: scaling undone, and without the markers of missing cells."""
    schema, layers = probe.schema, Layers()
    if schema.spread is not None and schema.shift is not None:
        layers.append(Rescale(schema.spread, schema.shift))
    if schema.columns and (kept := schema.columns[-1].features.stop) < probe.rows.x.shape[1]:
        layers.append(Select(range(kept)))
    return [layer.to(probe.rows.x.device) for layer in layers]


def layouts(probe: Probe, *, flat: bool) -> Iterator[Layers]:
    """The user's own layout, and the others that the same picture is commonly given in. `flat` rows come first."""
    shape = probe.shape
    if flat or len(shape) == 1:
        yield []
    if len(shape) == 1:
        return
    shaped = nn.Unflatten(1, shape)
    if probe.schema.channels_last:
        yield [shaped, Permute(0, 2, 3, 1)]
    yield [shaped]
    if not flat:
        yield [shaped, Permute(0, 2, 3, 1), nn.Flatten()] if probe.schema.channels_last else []
    if len(shape) == 2:
        yield [nn.Unflatten(1, (1, *shape))]
        yield [nn.Unflatten(1, (*shape, 1))]
    if len(shape) == 3:
        if shape[0] <= 4:
            yield [shaped, Permute(0, 2, 3, 1)]
        elif shape[2] <= 4:
            yield [shaped, Permute(0, 3, 1, 2)]
        if math.prod(sides := tuple(side for side in shape if side > 1)) == math.prod(shape) and len(sides) == 2:
            yield [nn.Unflatten(1, sides)]
