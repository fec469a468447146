"""Tells test rows that were copied from the training rows from those that equal one by chance."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sepbench.contracts.errors import InputError
from sepbench.contracts.randomness import generator_for
from sepbench.host.mapped import blocks

_FEW = 5
_VARIED = 50
"""With fewer distinct rows, data is a list of cases, and every split must repeat them."""


def row_hashes(x: Tensor) -> Tensor:
    """(n,) int64, equal for rows of `x` (n, d) that are equal in float32."""
    factors = torch.randint(2**62, x.shape[1:], generator=generator_for("rows"))
    bits = ((x[rows].detach().cpu().float() + 0.0).view(torch.int32) for rows in blocks(x))  # −0 + 0 is 0.
    return torch.cat([factors[:0], *((each * factors).sum(1) for each in bits)])


def refuse_overlap(training: Sequence[Tensor], test: Tensor, *, drawn: bool) -> None:
    """Refuse `test` (n, d) if more of its rows are among `training` than chance explains.

    For a split that was given, chance is how often a training row equals another. A split that was `drawn` cannot
    differ from that, so it is refused if most rows repeat although their columns leave room for all to differ.
    """
    seen, counts = torch.cat([row_hashes(part) for part in training]).unique(return_counts=True)
    shared, n = int(torch.isin(row_hashes(test), seen).sum()), len(test)
    found = f"{shared:,} of the {n:,} test rows are also training rows"
    if drawn:
        if shared > n / 2 and len(seen) >= _VARIED and _chance_of_equality(training[0]) * len(seen) < 0.01:
            raise InputError(f"{found}, because the data repeats its rows. Remove the copies, or give a test split.")
        return
    chance = float(counts[counts > 1].sum() / counts.sum())
    few = min(n / 2, max(_FEW, 0.7 * math.sqrt(n)))
    if shared > n * chance + 4 * math.sqrt(n * chance * (1 - chance)) + few:
        raise InputError(
            f"{found}, so the risk would be too low. Remove them from the training rows; or, for a trained model, "
            "give only the rows that it has not seen."
        )


def _chance_of_equality(x: Tensor) -> float:
    """An estimate from above: the product over columns of two cells' chance to be equal.

    Only columns of many values count. Those of few, such as categories, often go together.
    """
    counts = (column.unique(return_counts=True)[1].double() for column in x[:1000, :: 1 + x.shape[1] // 1000].T)
    return math.prod(float((each / each.sum()).square().sum()) for each in counts if len(each) > 10)
