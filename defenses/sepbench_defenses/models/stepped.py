"""A network for ℓ∞ that first turns each pixel into steps. Most steps are then flat within ε, and add no interval.

It brings no certificate. The verifiers read it as any other network.
"""

import math

import torch
from torch import nn

import sepbench
from sepbench import Count, Positive
from sepbench_defenses.models.intervals import start_narrow, worst_logits
from sepbench_defenses.models.layers import Centre, Steps
from sepbench_defenses.models.networks import image_shape
from sepbench_defenses.models.precision import quick_dtype
from sepbench_defenses.models.training import BATCH, batches, forgiving_loss, interval_optimiser, needs_training_data

WARM_UP, RISE = 0.1, 0.5
"""The shares of training over which the learning rate and ε rise from zero."""
_TITLE = ("IBP on steps", "The base model alone, trained on interval bounds behind a threshold of each pixel.")


def _check(task: sepbench.Task, *, eps: float, **_: object) -> None:
    needs_training_data(task)
    image_shape(task.shape or (task.dimension,), "stepnet")
    _steps(task.box, eps, 1)


@sepbench.model("stepnet", check=_check, robust=lambda **_: _TITLE)
def stepnet(
    training: sepbench.Training, *, eps: Positive = 0.1, levels: Count = 4, width: Count = 16, epochs: Count = 20
) -> nn.Module:
    """A ReLU network on `levels` thresholds of each pixel, trained on interval bounds for `eps` in ℓ∞."""
    channels, rows, columns = shape = image_shape(training.shape, "stepnet")
    network = nn.Sequential(
        nn.Unflatten(1, shape),
        _steps(training.box, eps, levels),
        nn.Conv2d(levels * channels, width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * (rows // 4) * (columns // 4), 8 * width),
        nn.ReLU(),
        nn.Linear(8 * width, training.classes),
    ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    steps = epochs * math.ceil(len(training.train) / BATCH)
    training.fit(network, lambda generator: _train(network, training, eps, steps, generator))
    return network  # type: ignore[no-any-return]


def _steps(box: sepbench.Box | None, eps: float, levels: int) -> Steps:
    """Evenly spaced, and out of reach of a pixel at either end of its range. They rise over half of what is left."""
    ends = (0.0, 0.0) if box is None else box.ends(torch.zeros(1))
    reach = 1.05 * eps  # Right at ε, rounding would leave the verifiers unsure of every background pixel.
    low, high = float(torch.as_tensor(ends[0]).min()) + reach, float(torch.as_tensor(ends[1]).max()) - reach
    if not 0 < high - low < math.inf:
        raise sepbench.InputError(f"eps={eps:g} needs pixels with a finite range of more than {2 * reach:g}.")
    width = (high - low) / (2 * levels)
    return Steps(torch.linspace(low, high - width, levels).tolist() if levels > 1 else [low + width / 2], width)


def _train(
    network: nn.Sequential, training: sepbench.Training, eps: float, steps: int, generator: torch.Generator
) -> None:
    """Each hidden layer is centred on the batch (Shi et al. 2021), which is folded into its bias at the end.

    Without that most units stay always on or always off, and the network learns little more than a linear model.
    """
    start_narrow(network, generator)
    *hidden, _ = (layer for layer in network if isinstance(layer, nn.Linear | nn.Conv2d))
    centres = {layer: Centre(len(layer.weight)).to(training.device) for layer in hidden}
    after: dict[nn.Module, Centre] = dict(centres.items())
    centred = nn.Sequential(*(each for layer in network for each in (layer, after.get(layer)) if each is not None))
    for layer in hidden:
        layer.bias = None
    optimiser, dtype = interval_optimiser(centred), quick_dtype(training.train.x)
    for step, batch in zip(range(steps), batches(training.train, BATCH, generator), strict=False):
        sepbench.checkpoint()
        progress = (step + 0.5) / steps
        rise = min(1.0, progress / RISE)
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
        with torch.enable_grad():
            optimiser.zero_grad()
            with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                worst = worst_logits(centred, batch.x, batch.y, eps * rise, math.inf, training.box)
            forgiving_loss(worst.float(), batch.y, rise).backward()
        optimiser.step()
    for layer, centre in centres.items():
        layer.bias = nn.Parameter(centre.bias.detach() - centre.mean)
