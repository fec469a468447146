"""Every public name. `sepbench` serves them on first use."""

from sepbench.adversary import Attack, Cascade, Oblivious, Player, Step, Target
from sepbench.api import benchmark, evaluate
from sepbench.authoring.checks import conformance_checks
from sepbench.base import Model
from sepbench.building import Built, build, load_task
from sepbench.cache import cache_folder
from sepbench.errors import BudgetExceeded, FalseCertificate, InputError, NotApplicable, PluginError, suggest
from sepbench.geometry import Box, Threat, distance, dual_norm, length, norm_ratio, sample_ball, shrink
from sepbench.params import Auto, Count, ModelSpec, Natural, NonNegative, Positive, Probability
from sepbench.plugins import attack, dataset, defense, model
from sepbench.protocols import (
    ABSTAIN,
    Certificate,
    Certifier,
    Classifier,
    Differentiable,
    Logits,
    Measured,
    Partitioned,
    Redrawable,
    Sampled,
    Searchable,
    Tuned,
)
from sepbench.quiet import checkpoint
from sepbench.randomness import draw_seed, generator_for, global_seed, seed_of
from sepbench.registry import Registry
from sepbench.separation.cover import vertex_cover
from sepbench.separation.estimate import Separation, estimate_separation
from sepbench.separation.graph import TooDense, conflicts
from sepbench.setting import Setting, Training
from sepbench.task import Split, Task

__all__ = [
    "ABSTAIN",
    "Attack",
    "Auto",
    "Box",
    "BudgetExceeded",
    "Built",
    "Cascade",
    "Certificate",
    "Certifier",
    "Classifier",
    "Count",
    "Differentiable",
    "FalseCertificate",
    "InputError",
    "Logits",
    "Measured",
    "Model",
    "ModelSpec",
    "Natural",
    "NonNegative",
    "NotApplicable",
    "Oblivious",
    "Partitioned",
    "Player",
    "PluginError",
    "Positive",
    "Probability",
    "Redrawable",
    "Registry",
    "Sampled",
    "Searchable",
    "Separation",
    "Setting",
    "Split",
    "Step",
    "Target",
    "Task",
    "Threat",
    "TooDense",
    "Training",
    "Tuned",
    "attack",
    "benchmark",
    "build",
    "cache_folder",
    "checkpoint",
    "conflicts",
    "conformance_checks",
    "dataset",
    "defense",
    "distance",
    "draw_seed",
    "dual_norm",
    "estimate_separation",
    "evaluate",
    "generator_for",
    "global_seed",
    "length",
    "load_task",
    "model",
    "norm_ratio",
    "sample_ball",
    "seed_of",
    "shrink",
    "suggest",
    "vertex_cover",
]
