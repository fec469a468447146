"""A saved defense's folder, as docs/formats.md describes it.

It holds the defense's ingredients, and not its objects. So every defense is saved alike, and no class is frozen by the
format. Loading builds the defense again, with the weights and settings that it had, and checks its answers.
"""

import hashlib
import io
import json
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from sepbench import __version__
from sepbench.contracts.errors import InputError
from sepbench.contracts.geometry import Threat
from sepbench.contracts.protocols import ABSTAIN, Tuned
from sepbench.host.files import Output
from sepbench.keeping import tasks
from sepbench.keeping.models import Form, forms, self_contained
from sepbench.keeping.recipes import Recipe
from sepbench.plugins.building import as_tuned, build_task
from sepbench.plugins.registry import Registry, describe
from sepbench.plugins.specs import Spec, format_params
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.work import affordable

FORMAT = 1
MANIFEST, _DATA, _WEIGHTS = "defense.json", "data.npz", "weights.safetensors"
_CHECKED = 256


def save(recipe: Recipe, built: Contestant, folder: Path, *, model: bool) -> None:
    """Nothing is written unless the files load, and give the defense's answers."""
    output = Output(folder, "save")
    output.claim(MANIFEST, _DATA, _WEIGHTS)
    fields, arrays = tasks.written(recipe.task)
    data, threat = io.BytesIO(), recipe.threat
    np.savez_compressed(data, **arrays)  # type: ignore[arg-type]
    parts = {"model": recipe.model_weights, "defense": recipe.defense_weights}
    weights = {f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}
    manifest = {
        "format": FORMAT,
        "sepbench": __version__,
        "defense": recipe.defense.label,
        "chosen": format_params(built.classifier.chosen()) if isinstance(built.classifier, Tuned) else "",
        "threat": {
            "norm": f"{threat.norm:g}",
            "eps": threat.eps,
            "oblivious": threat.oblivious,
            "rejection": threat.rejection,
        },
        "seed": recipe.seed,
        "dataset": recipe.dataset if recipe.task.own_model else None,
        "task": fields,
        "answers": _answers(recipe, built),
    }
    self_contained(recipe.registry, "defense", recipe.defense.label)
    common, faults = {_DATA: data.getvalue(), _WEIGHTS: safetensors.torch.save(weights)}, []
    try:
        for form, content in forms(recipe, built.setting.base, keep=model):
            files = _sealed(manifest, form, common | ({form.file: content} if form.file else {}))
            if form.kind == "absent" or not (fault := _fault_in(files, recipe, built)):
                break
            faults.append(fault)
        else:
            raise InputError(faults[0] if faults else "it is code, and neither a torch module nor an estimator.")
    except Exception as error:
        reason = error if isinstance(error, InputError) else describe(error)
        raise InputError(
            f"the defense cannot be saved with its base model: {reason} "
            "`save(folder, model=False)` leaves out a model of your own, which you then give to `load`."
        ) from error
    output.claim(*files)
    for name, content in files.items():
        output.write(name, content)
    for name in {*output.existing("model.*")} - {*files}:
        output.discard(name)


def read(folder: Path, registry: Registry, model: Any = None) -> tuple[Recipe, Contestant]:
    """The defense in `folder`, built again. `model` is its base model, if that was left out."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise InputError(f"it has format {manifest['format']}, and sepbench {__version__} reads {FORMAT}. Upgrade.")
        recipe = _recipe(manifest, folder, registry, model)
        saved = {name: torch.tensor(labels) for name, labels in manifest["answers"].items()}
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a whole saved defense ({describe(error)}).") from error
    built = recipe.contestant()
    for name, labels in saved.items():
        again = (built.judge.labels if name == "defense" else built.setting.base)(recipe.task.test.x[: len(labels)])
        # Where a sampled defense abstains is a matter of its noise.
        if wrong := int(((again != labels) & (again != ABSTAIN) & (labels != ABSTAIN)).sum()):
            raise InputError(
                f"the {name} gives other answers than were saved by sepbench {manifest['sepbench']}, at {wrong} of "
                f"{len(labels)} points. Load it with the same model, and the same versions of the libraries."
            )
    return recipe, built


def _answers(recipe: Recipe, built: Contestant) -> dict[str, list[int]]:
    """At the first test points, of whichever always answers alike. Against an oblivious adversary any draw will do."""
    x = recipe.task.test.x[: max(2, affordable(_CHECKED, built.setting))]
    asked = {"model": built.setting.base} | ({} if recipe.threat.oblivious else {"defense": built.judge.labels})
    answers = {name: ask(x).tolist() for name, ask in asked.items()}
    return {name: labels for name, labels in answers.items() if labels == asked[name](x).tolist()}


def _sealed(manifest: dict[str, Any], form: Form, files: dict[str, bytes]) -> dict[str, bytes]:
    """`files`, and last the manifest that holds their checksums."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    text = json.dumps(manifest | {"model": asdict(form), "files": checksums}, indent=1, ensure_ascii=False)
    return files | {MANIFEST: text.encode()}


def _fault_in(files: dict[str, bytes], recipe: Recipe, built: Contestant) -> str:
    with tempfile.TemporaryDirectory(prefix="sepbench-") as trial:
        for name, content in files.items():
            Path(trial, name).write_bytes(content)
        try:
            copy = read(Path(trial), recipe.registry)[1].setting.base
        except InputError as error:
            return str(error).removeprefix(f"{trial}: ")
        base, x = built.setting.base, recipe.task.test.x[:8]
        if base.scores and copy.scores and not torch.allclose(base.scores(x), copy.scores(x), 1e-3, 1e-3):
            return "its copy gives other scores."
    return ""


def _recipe(manifest: dict[str, Any], folder: Path, registry: Registry, model: Any) -> Recipe:
    form = Form(**manifest["model"])
    for name in filter(None, (_DATA, _WEIGHTS, form.file)):
        with (folder / Path(name).name).open("rb") as file:
            if name != Path(name).name or hashlib.file_digest(file, "sha256").hexdigest() != manifest["files"][name]:
                raise InputError(f"{name} has changed since it was saved.")
    with np.load(folder / _DATA, allow_pickle=False) as arrays:
        task = tasks.read(manifest["task"], dict(arrays))
    if manifest["dataset"] and form.kind == "spec":
        task = replace(task, own_model=build_task(self_contained(registry, "dataset", manifest["dataset"])).own_model)
    weights = safetensors.torch.load((folder / _WEIGHTS).read_bytes())
    model_weights, defense_weights = (
        {name.removeprefix(part): tensor for name, tensor in weights.items() if name.startswith(part)}
        for part in ("model/", "defense/")
    )
    defense = as_tuned(
        self_contained(registry, "defense", Spec.parse(manifest["defense"])), manifest["chosen"], registry
    )
    base, threat = form.read(folder, registry, model), Threat.of(**manifest["threat"])
    return Recipe(
        registry, manifest["dataset"], task, base, defense, threat, manifest["seed"], model_weights, defense_weights
    )
