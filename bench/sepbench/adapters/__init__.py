"""Turns the models that people bring into classifiers on flat inputs."""
