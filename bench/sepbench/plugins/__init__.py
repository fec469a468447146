"""Declares plugins, finds them, validates their parameters and calls their factories."""

from sepbench.plugins.declaring import KINDS, Kind, Plugin, attack, dataset, declared, defense, model, verifier

__all__ = ["KINDS", "Kind", "Plugin", "attack", "dataset", "declared", "defense", "model", "verifier"]
