"""Turns the models that people bring into classifiers on flat features: read, declare, check, wrap."""
