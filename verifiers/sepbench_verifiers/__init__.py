"""Proofs about networks and tree ensembles. This library imports nothing of sepbench."""
