"""Rechecks a run's folder without trusting what is written in it."""
