"""Verifiers: proofs about the models that people bring."""
