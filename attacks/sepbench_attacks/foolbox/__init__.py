"""Foolbox's attacks under their own names. Foolbox itself is imported by `mended`, on first use."""
