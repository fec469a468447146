"""Makes a model's scores into one column for each class, with gradients if they can be had."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sepbench.adapters.classes import match_columns
from sepbench.adapters.layers import Batches, KeepsCopies, Pick, Select, Threshold
from sepbench.adapters.outputs import Output
from sepbench.adapters.probe import Probe, sample
from sepbench.contracts.cost import Cost
from sepbench.contracts.model import Adapted
from sepbench.contracts.protocols import Classifier


@dataclass
class ByScores:
    """A black box that answers with its highest score."""

    adapted: Adapted

    def __call__(self, x: Tensor) -> Tensor:
        assert self.adapted.scores is not None
        return self.adapted.scores(x).argmax(1)


def scoring(
    chain: nn.Sequential, output: Output, probe: Probe, cost: Cost, *, singly: bool, classes: Sequence[str] | None
) -> nn.Module | Classifier:
    """A module from features to scores; or a `ByScores`, if `chain` computes outside torch."""
    width = max(2, output.width)
    if classes and len(classes) != width:
        raise probe.refusal(f"scores {width} classes, but classes= names {len(classes)}.")
    matched = match_columns(width, classes, probe)
    network = _for_any_batch(chain, output, probe, singly=singly)
    if output.width == 1:
        network.append(Threshold(0.5 if _is_probability(network, probe, cost) else 0.0))
    if matched.labels != tuple(range(width)):
        network.append(Select(sorted(range(width), key=matched.labels.__getitem__)))
    adapted = Adapted(matched.names)
    for candidate in (network, nn.Sequential(KeepsCopies(network))):
        if _stays_in_torch(candidate.to(probe.rows.x.device), probe.batch(2)):
            candidate.adapted = adapted  # type: ignore[assignment]
            return candidate
    unseen = Cost.guessed(probe.rows.x.shape[1], getattr(getattr(chain[-1], "function", None), "operations", None))
    cost = replace(cost, operations=max(cost.operations, unseen.operations))
    return ByScores(replace(adapted, flags=("black-box",), cost=cost, scores=_Detached(network), decisive=True))


def _for_any_batch(chain: nn.Sequential, output: Output, probe: Probe, *, singly: bool) -> nn.Sequential:
    """To (n, width). Models often squeeze a batch of one, and some then fail on it."""
    picked = nn.Sequential(*chain, Pick(output.route, output.width))
    if singly:
        return nn.Sequential(Batches(picked, 1, 1))
    try:
        alone = chain(probe.batch(1))
        if output.plain and alone.shape == (1, output.width):
            return nn.Sequential(*chain)
        if picked[-1](alone).shape == (1, output.width):
            return picked
    except Exception:
        pass
    return nn.Sequential(Batches(picked, 2))


def _is_probability(network: nn.Module, probe: Probe, cost: Cost) -> bool:
    """Whether one score stays in [0, 1], on the data and far from it. As a logit it would never be negative."""
    x = sample(probe.rows, 64, 4 * cost.operations).x
    for inputs in (x.clone(), -x, 4 * x, -4 * x):
        try:
            scores = network(inputs)
        except Exception:  # A model may reject inputs that it was not made for.
            continue
        if ((scores < 0) | (scores > 1)).any():
            return False
    return True


def _stays_in_torch(network: nn.Module, x: Tensor) -> bool:
    """Whether the gradient can be asked for. A model that only detaches or thresholds can still be traced."""
    x.requires_grad_()
    try:
        with torch.enable_grad():
            with _Departures() as departures:
                scores = network(x)
            if scores.requires_grad:
                return torch.autograd.grad(scores.sum(), x, allow_unused=True)[0] is not None or not departures.seen
    except Exception:
        return False
    return not departures.seen


class _Departures(TorchFunctionMode):
    """Notices values that leave torch."""

    seen = False

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(func, "__name__", "") in ("numpy", "__array__", "tolist", "__dlpack__")
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Detached:
    network: nn.Module

    def __call__(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            scores: Tensor = self.network(x.detach())
        return scores.to(x.device)
