"""The networks that sepbench trains itself."""

import math
from itertools import pairwise
from typing import Annotated, Literal, TypeAlias

import torch
from pydantic import Field
from torch import nn

import sepbench
from sepbench import Auto, Count, Later, NonNegative, Positive
from sepbench_defenses.models.layers import Standardise
from sepbench_defenses.models.training import BATCH, Recipe, needs_training_data, train

Norm: TypeAlias = Literal[1, 2, "inf"]
Share: TypeAlias = Annotated[float, Field(gt=0, le=1)]
MIN_STEPS = 800
MIN_SIDE = 8
_RECIPES = {
    "pgd": ("PGD", "adversarially, on the examples that PGD finds"),
    "trades": ("TRADES", "adversarially, with the TRADES loss"),
    "ibp": ("IBP", "to be certified, on interval bounds"),
    "noise": ("noise", "on inputs with Gaussian noise"),
}


def _recipe(**params: object) -> tuple[str, str] | None:
    if not (recipes := [recipe for key, recipe in _RECIPES.items() if params.get(key)]):
        return None
    names, manners = (" and ".join(words) for words in zip(*recipes, strict=True))
    return f"{names} training", f"The base model alone, trained {manners}."


def _check(task: sepbench.Task, **params: object) -> None:
    needs_training_data(task)
    if len(given := [name for name in ("pgd", "trades", "ibp", "consistency") if params.get(name)]) > 1:
        raise sepbench.InputError(f"{' and '.join(given)} are different ways to train. Give one.")
    if params.get("consistency") and not params.get("noise"):
        raise sepbench.InputError("consistency compares noisy copies. Give noise too, as in noise=0.5,consistency=5.")


@sepbench.model("linear", check=_check, robust=_recipe)
def linear(
    training: sepbench.Training,
    *,
    noise: NonNegative = 0.0,
    pgd: NonNegative = 0.0,
    norm: Norm = 2,
    epochs: Count | Auto = "auto",
    trades: Later[NonNegative] = 0.0,
    beta: Later[Positive] = 6.0,
    ibp: Later[NonNegative] = 0.0,
    alpha: Later[Share] = 0.5,
    consistency: Later[NonNegative] = 0.0,
) -> nn.Module:
    """Multinomial logistic regression."""
    recipe = Recipe(
        _steps(training, epochs, 5),
        _rate(training, 0.05),
        noise,
        pgd,
        float(norm),
        trades,
        beta,
        ibp,
        alpha,
        consistency,
    )
    layer = nn.Linear(training.dimension, training.classes)
    # From zero, directions that the data never varies in get no weight for an attack to use.
    nn.init.zeros_(layer.weight)
    return _fitted([layer], training, recipe)


@sepbench.model("mlp", check=_check, robust=_recipe)
def mlp(
    training: sepbench.Training,
    *,
    width: Count = 64,
    depth: Count = 2,
    noise: NonNegative = 0.0,
    pgd: NonNegative = 0.0,
    norm: Norm = 2,
    epochs: Count | Auto = "auto",
    trades: Later[NonNegative] = 0.0,
    beta: Later[Positive] = 6.0,
    ibp: Later[NonNegative] = 0.0,
    alpha: Later[Share] = 0.5,
    consistency: Later[NonNegative] = 0.0,
) -> nn.Module:
    """A fully connected ReLU network."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([training.dimension] + [width] * depth):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    recipe = Recipe(
        _steps(training, epochs, 8),
        _rate(training, 0.02),
        noise,
        pgd,
        float(norm),
        trades,
        beta,
        ibp,
        alpha,
        consistency,
    )
    return _fitted([*layers, nn.Linear(width, training.classes)], training, recipe)


def _needs_images(task: sepbench.Task, **params: object) -> None:
    _check(task, **params)
    image_shape(task.shape or (task.dimension,))


@sepbench.model("cnn", check=_needs_images, robust=_recipe)
def cnn(
    training: sepbench.Training,
    *,
    width: Later[Count] = 16,
    noise: NonNegative = 0.0,
    pgd: NonNegative = 0.0,
    norm: Norm = 2,
    epochs: Count | Auto = "auto",
    trades: Later[NonNegative] = 0.0,
    beta: Later[Positive] = 6.0,
    ibp: Later[NonNegative] = 0.0,
    alpha: Later[Share] = 0.5,
    consistency: Later[NonNegative] = 0.0,
) -> nn.Module:
    """A small ReLU network for images: two strided convolutions of `width` channels, then two dense layers."""
    channels, rows, columns = shape = image_shape(training.shape)
    layers = [
        nn.Unflatten(1, shape),
        nn.Conv2d(channels, width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(width * (rows // 4) * (columns // 4), 8 * width),
        nn.ReLU(),
        nn.Linear(8 * width, training.classes),
    ]
    usual = 20 if ibp else 3 if pgd or trades else 18 if noise else 6
    recipe = Recipe(
        _steps(training, epochs, usual), 0.005, noise, pgd, float(norm), trades, beta, ibp, alpha, consistency
    )
    # Convolutions this small are more than twice as fast with the channels last in memory.
    return _fitted([layer.to(memory_format=torch.channels_last) for layer in layers], training, recipe)  # type: ignore[call-overload]


def image_shape(shape: tuple[int, ...], model: str = "cnn") -> tuple[int, ...]:
    """(channels, height, width); a plain (height, width) is one channel."""
    if len(shape) not in (2, 3) or min(shape[-2:]) < MIN_SIDE:
        raise sepbench.InputError(
            f"model {model!r} needs images of shape (channels, height, width), at least {MIN_SIDE} pixels a side, and "
            f"an input here has shape {shape}. Use mlp."
        )
    return (1, *shape)[-3:]


def _steps(training: sepbench.Training, epochs: int | Auto, usual: int) -> int:
    batches = math.ceil(len(training.train) / BATCH)
    return max(MIN_STEPS, usual * batches) if epochs == "auto" else epochs * batches


def _rate(training: sepbench.Training, planar: float) -> float:
    """Adam moves every weight by about the rate, so a unit with many inputs needs a smaller one."""
    return planar / math.sqrt(max(1.0, training.dimension / 16))


def _fitted(layers: list[nn.Module], training: sepbench.Training, recipe: Recipe) -> nn.Module:
    standardise = Standardise(training.dimension)
    network = nn.Sequential(standardise, *layers)

    def fit(generator: torch.Generator) -> None:
        standardise.measure(
            training.train.x, noise=recipe.noise, shared=training.box is not None and training.box.uniform
        )
        train(network, training, recipe, generator)

    training.fit(network, fit)
    return network
