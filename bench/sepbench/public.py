"""Every public name. `sepbench` serves them on first use."""

from sepbench.api.classifiers import evaluate
from sepbench.api.defenses import benchmark
from sepbench.api.direct import adversarial_examples, certify, radii
from sepbench.authoring.checks import conformance_checks
from sepbench.contracts.adversary import Attack, Cascade, Oblivious, Player, Step
from sepbench.contracts.box import Box, limits
from sepbench.contracts.division import Division
from sepbench.contracts.domain import Domain
from sepbench.contracts.errors import (
    BudgetExceeded,
    FalseCertificate,
    InputError,
    NotApplicable,
    PluginError,
    ambiguous,
    suggest,
)
from sepbench.contracts.geometry import Threat, distance, dual_norm, length, norm_ratio, parse_eps, sample_ball, shrink
from sepbench.contracts.model import Model
from sepbench.contracts.moves import Moves
from sepbench.contracts.params import Auto, Count, ModelSpec, Natural, NonNegative, Positive, Probability
from sepbench.contracts.proofs import Proofs, StoredModel, stored_network
from sepbench.contracts.protocols import (
    ABSTAIN,
    Aware,
    Certificate,
    Certifier,
    Classifier,
    Differentiable,
    Logits,
    Measured,
    Partitioned,
    Redrawable,
    Resolvable,
    Sampled,
    Searchable,
    Tuned,
)
from sepbench.contracts.randomness import draw_seed, generator_for, global_seed, seed_of
from sepbench.contracts.schema import Column, Schema
from sepbench.contracts.setting import Later, Setting, Training
from sepbench.contracts.stage import Evidence, Method, Provable, Query, Stage
from sepbench.contracts.steps import project, room, steepest, steepest_within
from sepbench.contracts.target import Target
from sepbench.contracts.task import Split, Task
from sepbench.host.cache import cache_folder
from sepbench.host.mapped import blocks, mapped_zeros
from sepbench.host.progress import report as report_progress
from sepbench.host.quiet import checkpoint
from sepbench.keeping.built import Built, build
from sepbench.loading import load
from sepbench.plugins.building import load_task
from sepbench.plugins.declaring import attack, dataset, defense, model, verifier
from sepbench.plugins.loading import run_file
from sepbench.plugins.registry import Registry
from sepbench.separation.cover import vertex_cover
from sepbench.separation.estimate import Separation, estimate_separation
from sepbench.separation.graph import TooDense, conflicts

__all__ = [
    "ABSTAIN",
    "Attack",
    "Auto",
    "Aware",
    "Box",
    "BudgetExceeded",
    "Built",
    "Cascade",
    "Certificate",
    "Certifier",
    "Classifier",
    "Column",
    "Count",
    "Differentiable",
    "Division",
    "Domain",
    "Evidence",
    "FalseCertificate",
    "InputError",
    "Later",
    "Logits",
    "Measured",
    "Method",
    "Model",
    "ModelSpec",
    "Moves",
    "Natural",
    "NonNegative",
    "NotApplicable",
    "Oblivious",
    "Partitioned",
    "Player",
    "PluginError",
    "Positive",
    "Probability",
    "Proofs",
    "Provable",
    "Query",
    "Redrawable",
    "Registry",
    "Resolvable",
    "Sampled",
    "Schema",
    "Searchable",
    "Separation",
    "Setting",
    "Split",
    "Stage",
    "Step",
    "StoredModel",
    "Target",
    "Task",
    "Threat",
    "TooDense",
    "Training",
    "Tuned",
    "adversarial_examples",
    "ambiguous",
    "attack",
    "benchmark",
    "blocks",
    "build",
    "cache_folder",
    "certify",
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
    "limits",
    "load",
    "load_task",
    "mapped_zeros",
    "model",
    "norm_ratio",
    "parse_eps",
    "project",
    "radii",
    "report_progress",
    "room",
    "run_file",
    "sample_ball",
    "seed_of",
    "shrink",
    "steepest",
    "steepest_within",
    "stored_network",
    "suggest",
    "verifier",
    "vertex_cover",
]
