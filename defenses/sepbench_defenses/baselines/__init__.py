"""The defenses that partition smoothing is compared with."""
