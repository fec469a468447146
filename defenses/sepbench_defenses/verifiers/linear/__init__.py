"""Intervals and linear bounds on a graph, for many regions at once."""
