"""Optimised bounds and branch and bound for any operators, on the graph itself."""
