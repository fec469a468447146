"""Planted errors (Zimmermann et al. 2022): an attack that misses an error known to exist says nothing of a defense."""
