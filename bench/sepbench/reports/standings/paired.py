"""Whether two rows differ, judged on the test points that they share."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from sepbench.reports.standings.outcomes import Losses

LEVEL = 0.05


def p_value(a: Losses, b: Losses) -> float:
    """Two-sided and exact: the chance of so large a total difference, were each point's as likely to go either way.

    A point's loss is its mean over seeds. With one seed each, this is McNemar's exact test.
    """
    scale = math.lcm(a.seeds, b.seeds)
    differences = a.counts * (scale // a.seeds) - b.counts * (scale // b.seeds)
    return _sign_flips(tuple(np.bincount(np.abs(differences))[1:].tolist()), abs(int(differences.sum())))


@lru_cache(maxsize=1 << 16)
def _sign_flips(counts: tuple[int, ...], observed: int) -> float:
    """P(|Σ ±dᵢ| ≥ observed), where `counts[k]` of the dᵢ equal k + 1. The error is below 1e-12."""
    if not observed:
        return 1.0
    total = sum(size * count for size, count in enumerate(counts, 1))
    length = 1 << total.bit_length()
    angles = -2j * np.pi * np.fft.rfftfreq(length)
    transform = np.ones_like(angles)
    for size, count in enumerate(counts, 1):
        if count:
            transform *= ((1 + np.exp(size * angles)) / 2) ** count
    # The distribution of the sum of those dᵢ that got a plus.
    chances = np.fft.irfft(transform, length)
    return float(np.clip(2 * chances[(total + observed) // 2 : total + 1].sum(), 0, 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction. The chance that any true tie ends at or below a level is at most that level."""
    adjusted, least = [1.0] * len(p_values), 0.0
    for done, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[place] = least = max(least, min(1.0, (len(p_values) - done) * p_values[place]))
    return adjusted
