"""Foolbox's attacks under their own names. Foolbox itself is imported on first use."""
