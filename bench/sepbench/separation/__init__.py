"""Ŝ(2ε), the share of a sample that every classifier gets wrong under attack (Lemmas 1 and 7)."""
