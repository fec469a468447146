"""Finds, by trying, how a model is called on a batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sepbench.adapters.feeds import Feed, TableFeed
from sepbench.adapters.outputs import Output, described, outputs
from sepbench.adapters.probe import Probe, summary
from sepbench.contracts.errors import InputError

ANY = 2**20


@dataclass(frozen=True)
class Call:
    """The original on features. It takes from `least` to `most` rows at once."""

    feed: Feed | TableFeed
    answer: Callable[[Any], Any]
    outputs: tuple[Output, ...]
    least: int = 1
    most: int = ANY

    def __call__(self, x: Tensor, wanted: Sequence[Output]) -> list[Any]:
        """The `wanted` parts of its answer to `x` (n, d)."""
        pieces = []
        for piece in x.split(self.most):
            given = piece if len(piece) >= self.least else piece[[0] * self.least]
            answer = self.answer(self.feed(given))
            pieces.append([output.take(answer, len(given))[: len(piece)] for output in wanted])
        return [joined(parts) for parts in zip(*pieces, strict=True)]


def joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def first_that_runs(answer: Callable[[Any], Any], feeds: Iterable[Feed | TableFeed], probe: Probe) -> Call:
    """The first feed on which `answer` answers for each input; or a refusal that says why the likeliest fails."""
    feeds, complaints = list(feeds), []
    # A batch that is as long as a side of an input, or as the scores, could be taken for that axis.
    size = next(size for size in (3, 5, 7, 11, 13, 17) if size not in (*probe.shape, len(probe.class_names)))
    for rows in (size, 1):
        for feed in feeds:
            given = feed(probe.batch(rows))
            try:
                answered = answer(given)
            except InputError:
                raise
            except Exception as error:
                complaints.append(f"fails on {_described(given)}. {summary(error)}")
                continue
            if found := tuple(outputs(answered, rows)):
                return _for_any_batch(Call(feed, answer, found), probe) if rows > 1 else Call(feed, answer, found, 1, 1)
            complaints.append(f"returned {described(answered)} for {rows} inputs, not scores or one label for each.")
    raise probe.refusal(complaints[0])


def _for_any_batch(call: Call, probe: Probe) -> Call:
    """Models often squeeze a batch of one, and some then fail on it."""
    try:
        answer = call.answer(call.feed(probe.batch(1)))
        for output in call.outputs:
            output.take(answer, 1)
    except Exception:
        return replace(call, least=2)
    kept = getattr(answer, "ndim", None) == 2
    return replace(call, outputs=tuple(replace(output, plain=output.plain and kept) for output in call.outputs))


def _described(given: Any) -> str:
    if hasattr(given, "columns"):
        return "the table"
    return f"a {str(given.dtype).removeprefix('torch.')} batch of shape {tuple(given.shape)}"
