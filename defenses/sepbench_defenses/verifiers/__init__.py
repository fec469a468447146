"""Verifiers: proofs about the models that people bring."""

from sepbench_defenses.verifiers import auto

__all__ = ["auto"]
