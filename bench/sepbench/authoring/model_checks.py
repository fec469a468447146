"""What a base model must do besides answering. Each function is a check of its name."""

import torch

from sepbench.authoring.classifier_checks import answers
from sepbench.authoring.defense_checks import require_gradients
from sepbench.authoring.trial import Trial, require
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.model import Model
from sepbench.plugins.weights import Weights


def learns(trial: Trial) -> None:
    test = trial.ground.task.test[:1000]
    correct, constant = int((trial.classifier(test.x.clone()) == test.y).sum()), int(test.y.bincount().max())
    require(correct > constant, f"it gets {correct} of {len(test)} points right; a constant answer gets {constant}.")


def gradients(trial: Trial) -> None:
    model = trial.classifier
    if not isinstance(model, Model) or model.logits is None:
        raise NotApplicable("it returns labels only")
    require_gradients(trial, model.logits)


def stored_weights(trial: Trial) -> None:
    weights: Weights = {}
    trained = trial.fresh(weights=weights)
    if not weights:
        raise NotApplicable("it does not call training.fit")
    require(
        torch.equal(answers(trial, trained), answers(trial, trial.fresh(weights=weights))),
        "rebuilt from its stored weights, it answers differently. Keep all that training sets in the module's state.",
    )


TESTS = (learns, gradients, stored_weights)
