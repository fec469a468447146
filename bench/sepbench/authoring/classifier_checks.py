"""What defenses and base models alike must do. Each function is a check of its name."""

import torch
from torch import Tensor, nn

from sepbench.authoring.trial import Trial, require
from sepbench.contracts.model import Model
from sepbench.contracts.protocols import ABSTAIN, Classifier, Sampled
from sepbench.contracts.target import ask
from sepbench.scoring.diagnostics import depends_on_batch, is_repeatable


def steady(classifier: Classifier) -> Classifier:
    """The classifier, or the stand-in of one that is declared to answer by sampling."""
    return classifier.stand_in() if isinstance(classifier, Sampled) else classifier


def answers(trial: Trial, classifier: Classifier) -> Tensor:
    return ask(steady(classifier), trial.probes, trial.classes)


def _unchecked(classifier: Classifier, x: Tensor) -> Tensor:
    if isinstance(classifier, Model) and not isinstance(classifier.source, nn.Module):
        classifier = classifier.source
    answer = classifier(x)
    require(hasattr(answer, "__len__"), f"it returned {type(answer).__name__}, not a tensor of labels.")
    return torch.as_tensor(answer)


def builds(trial: Trial) -> None:
    require(callable(trial.classifier), "the factory must return a classifier.")


def shapes(trial: Trial) -> None:
    for n in (1, 2, 7):
        labels = _unchecked(trial.classifier, trial.probes[:n].clone())
        require(labels.shape == (n,), f"for a batch of {n} it returned shape {tuple(labels.shape)}, not ({n},).")
        require(not labels.is_floating_point(), f"it returned {labels.dtype}, not integer labels.")


def label_range(trial: Trial) -> None:
    classes = trial.classes
    labels = set(_unchecked(trial.classifier, trial.probes.clone()).long().tolist())
    stray = sorted(labels - {ABSTAIN, *range(classes)})
    require(not stray, f"it returned {stray[:5]}; labels are 0..{classes - 1}, or sepbench.ABSTAIN.")


def inputs_unchanged(trial: Trial) -> None:
    task, x = trial.ground.copied(), trial.probes[:16].clone()
    trial.fresh(task=task)(x)
    require(torch.equal(x, trial.probes[:16]), "it changed its input in place. Work on a copy.")
    require(task.digest == trial.ground.task.digest, "it changed the data it was given, which other jobs share.")


def repeatable(trial: Trial) -> None:
    require(
        is_repeatable(steady(trial.classifier), trial.probes, trial.classes),
        "the same inputs got different answers. Draw once, when it is built, or declare it sepbench.Sampled.",
    )


def seeding(trial: Trial) -> None:
    require(
        torch.equal(answers(trial, trial.fresh()), answers(trial, trial.fresh())),
        "two builds from one seed answer differently. Draw random numbers only from the generator it is given.",
    )


def batch_independence(trial: Trial) -> None:
    require(
        not depends_on_batch(steady(trial.classifier), trial.probes, trial.classes),
        "an input's answer depends on the other inputs in its batch, or on their order.",
    )


TESTS = (builds, shapes, label_range, inputs_unchanged, repeatable, seeding, batch_independence)
