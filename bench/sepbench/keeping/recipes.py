"""What a built defense is made of. Building, loading a saved folder and loading a run all go through it."""

from dataclasses import dataclass, field, replace
from typing import Any

from sepbench.contracts.geometry import Threat
from sepbench.contracts.model import Model
from sepbench.contracts.task import Task
from sepbench.plugins.models import adapted_model, build_model, warn
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Bound
from sepbench.plugins.weights import Weights
from sepbench.scoring.contestant import Contestant


@dataclass(frozen=True)
class Given:
    """A model that is no plugin, with the arguments that say how to read it."""

    model: Any
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """Building adds to the weights whatever it has to train, so that building again trains nothing."""

    registry: Registry
    dataset: str | None
    """The spec that `task` came from, if any."""
    task: Task
    model: Bound | Given
    defense: Bound
    threat: Threat
    seed: int
    model_weights: Weights = field(default_factory=dict)
    defense_weights: Weights = field(default_factory=dict)

    def contestant(self) -> Contestant:
        task = replace(self.task, test_split="defined")  # Nothing is scored, so a trained model may meet any split.
        if isinstance(self.model, Bound):
            base = build_model(self.registry, self.model, task, self.model_weights)
        elif isinstance(self.model.model, Model):
            base = self.model.model
        else:
            base = warn(adapted_model(self.model.model, task, **self.model.options))
        return Contestant.of(task, base, self.defense, self.threat, self.seed, self.defense_weights)
