"""Scoring in the caller's own process, for notebooks and tests. Each call returns rows of `results.csv`."""

from sepbench.api.classifiers import evaluate
from sepbench.api.defenses import Details, benchmark

__all__ = ["Details", "benchmark", "evaluate"]
