"""Bounds for networks that use the geometry of ℓ2, in which linear bounds alone prove little."""
