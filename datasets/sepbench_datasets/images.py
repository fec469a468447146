"""Fashion-MNIST, MNIST and CIFAR-10, whole or by subsets of classes."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

import sepbench
from sepbench import Box, Count, InputError, Natural, Split, Task
from sepbench_datasets import sources
from sepbench_datasets.image_files import Images, read_cifar, read_idx

CLASSES = 10
VALIDATION_SHARE = 1 / 12
TUNING_SHARE = 1 / 5
"""Of the validation images: those left to parameters at `auto` when the others are scored."""


def _declare(name: str, description: str, read: Callable[[list[Path]], tuple[Images, Images]]) -> Callable[..., Task]:
    def dataset(
        generator: torch.Generator,
        *,
        classes: tuple[int, ...] | None = None,
        folder: str | None = None,
        split: Literal["test", "train"] = "test",
        per_class: Count | None = None,
        seed: Natural = 0,
        score: Literal["test", "validation"] = "test",
    ) -> Task:
        chosen = _checked(classes)
        training, testing = read(sources.SOURCES[name].locate(folder))
        order = np.random.default_rng(seed).permutation(_rows_of(training, chosen))
        held = max(1, round(VALIDATION_SHARE * len(order)))
        train = _split(training, order[held:], chosen)
        validation, test = _split(training, order[:held], chosen), _split(testing, _rows_of(testing, chosen), chosen)
        if score == "validation":
            tuning = max(1, round(TUNING_SHARE * held))
            validation, test = validation[:tuning], validation[tuning:]
        rows = None
        if split == "train" or per_class:
            measured = training if split == "train" else testing
            rows = _split(measured, _rows_of(measured, chosen, per_class), chosen)
        return Task(
            train,
            validation,
            test,
            train.x,
            class_names=tuple(map(str, chosen)),
            box=Box(0, 1),
            shape=training.pixels.shape[1:],
            units="pixel values / 255, in [0, 1]",
            model="cnn",
            rows=rows,
            test_split="drawn" if score == "validation" else "defined",
        )

    dataset.__doc__ = f"""{description}

    `folder` holds the published files; without it they are found or downloaded. `split` and `per_class` choose the
    rows that `sepbench separation` measures. Runs score the test split, in the file's order. With
    `score=validation` they score held-out training images in its place, and models train on the same images as ever.
    """
    return sepbench.dataset(name)(dataset)


fashion_mnist = _declare("fashion-mnist", "70,000 grey 28×28 images of clothing, in ten classes.", read_idx)
mnist = _declare("mnist", "70,000 handwritten digits of 28×28 pixels, in ten classes.", read_idx)
cifar10 = _declare("cifar10", "60,000 colour 32×32 images of animals and vehicles, in ten classes.", read_cifar)


def _checked(classes: tuple[int, ...] | None) -> list[int]:
    chosen = sorted(set(classes or range(CLASSES)))
    if len(chosen) < max(2, len(classes or ())) or chosen[0] < 0 or chosen[-1] >= CLASSES:
        raise InputError(f"classes: give two or more different numbers from 0 to {CLASSES - 1}, as in classes=3+7.")
    return chosen


def _rows_of(images: Images, classes: list[int], per_class: int | None = None) -> NDArray[np.intp]:
    """The first `per_class` rows of each class, or all of them, in the file's order."""
    rows = [np.flatnonzero(images.labels == label)[:per_class] for label in classes]
    if per_class and (fewest := min(map(len, rows))) < per_class:
        raise InputError(f"per_class={per_class}: this split has only {fewest} images of its smallest class.")
    return np.sort(np.concatenate(rows))


def _split(images: Images, rows: NDArray[np.intp], classes: list[int]) -> Split:
    pixels = torch.from_numpy(images.pixels[rows].reshape(len(rows), -1))
    return Split(pixels.float().div_(255), torch.from_numpy(np.searchsorted(classes, images.labels[rows])).long())
