"""The nearest-site rule, and the searches that bracket its distance to an error. Two defenses are built on it."""
