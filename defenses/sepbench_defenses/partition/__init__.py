"""Partition smoothing."""
