"""Time and base-model evaluations per query, on a classifier that has not been asked anything yet."""

import statistics
import time

import torch
from torch import Tensor

from sepbench.contracts.model import Model, checked_labels
from sepbench.contracts.protocols import Classifier
from sepbench.results.header import Timing

_WORK = 2**24
"""Input values that one timed batch may push through the base model."""


def time_queries(classifier: Classifier, base: Model, x: Tensor) -> Timing:
    """Sizes follow evaluation counts and never the clock, so a stateful classifier sees the same queries."""

    def timed(batch: Tensor) -> tuple[float, float]:
        batch, before = batch.clone(), base.evaluations
        start = time.perf_counter()
        answer = classifier(batch)
        if batch.is_cuda:
            torch.cuda.synchronize(batch.device)
        seconds = time.perf_counter() - start
        checked_labels(answer, batch, base.classes, "the defense")
        return 1e6 * seconds / len(batch), (base.evaluations - before) / len(batch)

    singles = x[:5].split(1)
    single_cold = [timed(row) for row in singles]
    cost = (1 + statistics.mean(evaluations for _, evaluations in single_cold)) * x.shape[1]
    batch = (x[5:] if len(x) > 5 else x)[: max(4, min(1024, int(_WORK / cost)))]
    cold_us, cold_evaluations = timed(batch)
    warm_us, warm_evaluations = min(timed(batch) for _ in range(3))
    return Timing(
        query_us=warm_us,
        query_cold_us=cold_us,
        query_single_us=statistics.median(timed(row)[0] for row in singles),
        query_single_cold_us=statistics.median(us for us, _ in single_cold),
        base_evals=warm_evaluations,
        base_evals_cold=cold_evaluations,
    )
