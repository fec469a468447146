"""The set N of Appendix A: e^(0.118d) unit vectors far from one another."""

import math

import numpy as np
import torch
from torch import Tensor

import sepbench
from sepbench_datasets.synthetic import directions

DISTANCE = 1.2
GREEDY_UP_TO = 50
COMPARED = 1000
MAX_SIZE = 2**62
"""Reached at d = 365. No sample meets a member twice by then, so a larger set would look the same."""


class SphericalCode:
    """Up to d = 50 the vectors are listed, at least 1.2 apart.

    For large d no such set exists (Kabatiansky and Levenshtein allow e^(0.102d)). Above 50, member i is a random
    direction seeded by i, typically √2 from the others.
    """

    def __init__(self, d: int, seed: int) -> None:
        self.d, self.seed = d, seed
        self.size = min(MAX_SIZE, round(math.exp(min(0.118 * d, 50))))
        self._listed = _greedy(self.size, d, sepbench.generator_for(seed)) if d <= GREEDY_UP_TO else None

    def members(self, indices: Tensor) -> Tensor:
        """(n, d) float32 unit vectors, each a function of its index and the seed."""
        if self._listed is not None:
            return self._listed[indices]
        distinct, places = indices.unique(return_inverse=True)
        vectors = np.empty((len(distinct), self.d), dtype=np.float32)
        # numpy's generator, because torch's keeps only 32 bits of a seed.
        for vector, index in zip(vectors, distinct.tolist(), strict=True):
            np.random.default_rng((self.seed, index)).standard_normal(dtype=np.float32, out=vector)
        return torch.nn.functional.normalize(torch.from_numpy(vectors))[places]

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """(count, d) members, drawn uniformly."""
        return self.members(torch.randint(self.size, (count,), generator=generator))

    def smallest_distance(self) -> float:
        """Among the first 1,000 members; 2 if there is only one."""
        vectors = self.members(torch.arange(min(self.size, COMPARED)))
        return math.sqrt(2 - 2 * float((vectors @ vectors.T).fill_diagonal_(-1).max()))


def _greedy(size: int, d: int, generator: torch.Generator) -> Tensor:
    """Keep each random direction that is far enough from all those kept before it."""
    cosine = 1 - DISTANCE**2 / 2 - 1e-6
    kept = torch.empty(0, d)
    while len(kept) < size:
        candidates = directions(4096, d, generator)
        # In blocks: few candidates survive the first, which saves most of the products.
        for block in kept.split(64):
            candidates = candidates[(candidates @ block.T <= cosine).all(1)]
        while len(candidates) and len(kept) < size:
            kept = torch.cat([kept, candidates[:1]])
            candidates = candidates[candidates @ candidates[0] <= cosine]
    return kept
