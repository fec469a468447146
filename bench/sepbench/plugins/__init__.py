"""Declares plugins, finds them, validates their parameters and calls their factories."""
