"""A defense ready to use."""

import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sepbench.api.entrants import Factory, Stages, bound, stages, working
from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import Rejection, Threat
from sepbench.contracts.protocols import ABSTAIN, Certifier, Classifier
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.setting import Setting
from sepbench.contracts.task import Split, Task
from sepbench.host.arithmetic import plain_arithmetic
from sepbench.keeping.recipes import Given, Recipe
from sepbench.keeping.rows import Intake, as_labels
from sepbench.plugins.building import load_task
from sepbench.plugins.registry import Registry
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.work import chunks

_LADDER = 2.0 ** np.arange(-8, 2.1, 1 / 8)


class Built:
    """A defense, with what it was built from.

    `predict` and `radius` take rows as the dataset had them: a DataFrame, whose columns are found by name, an array or
    a tensor. They answer with a Series, an array or a tensor. `classifier` takes the flat features of `task` instead.
    """

    task: Task
    setting: Setting
    classifier: Classifier

    def __init__(self, recipe: Recipe, contestant: Contestant) -> None:
        self._recipe, self._contestant, self._intake = recipe, contestant, Intake(recipe.task)
        self.task, self.setting = recipe.task, self._contestant.setting
        self.classifier = self._intake.guarded(self._contestant.classifier)

    def predict(self, rows: Any) -> Any:
        """The label of each row, as the data writes it. An abstention is −1 among numbers, and else None."""
        numbers = self._points(rows).y if len(rows) else torch.zeros(0, dtype=torch.int64)
        return _like(
            rows, as_labels(numbers, self.task, self.setting.base.adapted.class_names or self.task.class_names)
        )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def radius(self, rows: Any, *, verifiers: Stages = None) -> Any:
        """For each row, an ε within which the answer of `predict` is proved to stay. It is 0 where nothing is proved.

        The norm, the units and the threat model are those that the defense was built for.
        """
        radius = np.zeros(len(rows))
        if len(rows):
            points, box = self._points(rows), self.task.box
            if box and not (inside := box.holds(points.x)).all():
                raise InputError(f"rows: row {int((~inside).nonzero()[0])} is outside the box of valid inputs.")
            if (answered := points.y != ABSTAIN).any():
                radius[answered.cpu().numpy()] = self._proved(points[answered], verifiers).cpu().numpy()
        return _like(rows, radius)

    def save(self, folder: str | os.PathLike[str], *, model: bool = True) -> Path:
        """Write the defense, its base model and its data to `folder`, for `sepbench.load`. Nothing is pickled.

        Without `model`, a base model of the user's is left out, and must be given to `load`.
        """
        from sepbench.keeping.folders import save

        save(self._recipe, self._contestant, Path(folder).expanduser(), model=model)
        return Path(folder)

    def _points(self, rows: Any) -> Split:
        """The rows' features, with the defense's answers."""
        x, values = self._intake.read(rows)
        with plain_arithmetic(), self.task.own.joined_by(x, values) if self.task.own else nullcontext():
            answers = [self._contestant.judge.labels(x[part]) for part in chunks(len(x), x.shape[1])]
        return Split(x, torch.cat(answers))

    def _proved(self, points: Split, verifiers: Stages) -> Tensor:
        from sepbench.scoring.grid import natural_grid
        from sepbench.scoring.harness import face
        from sepbench.scoring.strong import Course

        built, seed = self.setting.threat, self._recipe.seed
        grid = (*natural_grid(self.task, built.norm), *filter(None, built.eps))
        if isinstance(self._contestant.classifier, Certifier):  # Most certificates stop at an ε that they were given.
            grid += tuple(max(grid) * _LADDER)
        threat = replace(built, eps=grid, oblivious=False, rules=replace(built.rules, own_boxes=False))
        who = replace(self._contestant, setting=replace(self.setting, threat=threat), flags=set())
        with working("radius"), global_seed(seed_of("harness", seed)):
            who.examine(points)
            provers = stages(self._recipe.registry, "verifier", verifiers)
            findings = face(who, (), provers, points, Course(audit=False, at_grid=False, narrow=True))
        if findings.alpha is None or findings.claimed:
            doubt = (
                "the radii are only claimed, by code that is not sepbench's"
                if findings.claimed
                else "nothing is proved"
            )
            warnings.warn(f"{doubt} about this defense.", stacklevel=5)
        return torch.zeros(len(points)) if findings.alpha is None else findings.arrays["radius"]


def build(
    dataset: str | Task,
    defense: str | Factory | None = None,
    *,
    model: Any = None,
    eps: float | str | Sequence[float | str] = 0.0,
    norm: float | str = 2.0,
    oblivious: bool = False,
    rejection: Rejection = "error",
    seed: int = 0,
    registry: Registry | None = None,
) -> Built:
    """Build a defense exactly as a run would."""
    threat = Threat.of(norm, eps, oblivious=oblivious, rejection=rejection)
    registry = registry or Registry()
    spec, task = (None, dataset) if isinstance(dataset, Task) else (dataset, load_task(dataset, registry))
    base = registry.bind("model", model or task.model) if model is None or isinstance(model, str) else Given(model)
    recipe = Recipe(registry, spec, task, base, bound(registry, "defense", defense), threat, seed)
    return Built(recipe, recipe.contestant())


def _like(rows: Any, answers: NDArray[Any]) -> Any:
    if hasattr(rows, "iloc"):
        import pandas as pd

        return pd.Series(answers, rows.index)
    numeric = isinstance(rows, Tensor) and answers.dtype.kind in "bif"
    return torch.from_numpy(answers).to(rows.device) if numeric else answers
