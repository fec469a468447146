"""Which of the tensors in a trace are the defense's scores, and which of its comparisons make it abstain.

Each guess is held against the answers that the defense gave in that same call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sepbench import ABSTAIN, Model
from sepbench_attacks.guides.guide import View
from sepbench_attacks.guides.tracing import Trace

Reading: TypeAlias = Callable[[Trace, Any], Tensor | None]
"""Finds (n, classes) scores, given a trace and what the traced function returned."""
_AGREEMENT = 0.75


@dataclass(frozen=True)
class TracedScores:
    """Differentiable scores of `function`, which itself returns labels or scores.

    `gates` has the number of each comparison that holds on every accepted input, and a factor that makes it so.
    """

    function: Callable[[Tensor], Any]
    base: Model
    reading: Reading
    gates: tuple[tuple[int, float], ...]
    mended: bool
    """Whether the gradient passes over a flat step or a gap, and so is only that of a smooth likeness."""

    def __call__(self, x: Tensor) -> View:
        trace = Trace(x, self.base.classes)
        scores = self.reading(trace, trace.run(self.function, self.base.source))
        gates = [factor * trace.tests[number] for number, factor in self.gates if number < len(trace.tests)]
        if scores is None:
            scores = x.new_zeros(len(x), self.base.classes)
        return View(scores, torch.stack(gates).amin(0) if gates else None)


def read(function: Callable[[Tensor], Any], base: Model, x: Tensor, *, detector: bool) -> TracedScores | None:
    """Trace `function` on the trial inputs `x`. None if it has no scores that explain its answers."""
    with torch.enable_grad():
        trace = Trace(x.detach(), base.classes)
        try:
            result = trace.run(function, base.source)
            answers = torch.as_tensor(result).detach().to(x.device)
        except Exception:  # Someone's code, run in a way that it was not written for. Other guides remain.
            return None
        answers = answers.argmax(1) if answers.ndim == 2 else answers.long()
        accepted = answers != ABSTAIN
        for reading in _readings():
            scores = reading(trace, result)
            if scores is not None and (scores.argmax(1) == answers)[accepted].float().mean() >= _AGREEMENT:
                gates = tuple(_gates(trace, accepted)) if detector or not accepted.all() else ()
                return TracedScores(function, base, reading, gates, trace.mended)
    return None


def returned(trace: Trace, result: Any) -> Tensor | None:
    """The function's own scores."""
    return result if isinstance(result, Tensor) and result.ndim == 2 and result.requires_grad else None


def _readings() -> Iterator[Reading]:
    """Best first: scores that cannot saturate, then those nearest to the answer."""
    yield partial(_mean, "squashed", False)
    yield _last_squashed
    yield returned
    for notes in ("decided", "based", "exported"):
        yield from (partial(_mean, notes, by_row) for by_row in (False, True))
    yield from (partial(_threshold, sign) for sign in (1, -1))


def _mean(notes: str, by_row: bool, trace: Trace, _: Any) -> Tensor | None:
    """The mean over the members of an ensemble, or over noisy copies. Those of one input may be together, `by_row`."""
    parts, count = getattr(trace, notes), len(trace.x)
    if not parts or sum(map(len, parts)) % count:
        return None
    scores = torch.cat([part.float() for part in parts])
    return scores.view(count, -1, trace.classes).mean(1) if by_row else scores.view(-1, count, trace.classes).mean(0)


def _last_squashed(trace: Trace, _: Any) -> Tensor | None:
    return trace.squashed[-1] if trace.squashed and len(trace.squashed[-1]) == len(trace.x) else None


def _threshold(sign: int, trace: Trace, _: Any) -> Tensor | None:
    """Two classes, told apart by one comparison."""
    if trace.classes != 2 or not trace.tests:
        return None
    return torch.nn.functional.pad(sign * trace.tests[-1][:, None], (1, 0))


def _gates(trace: Trace, accepted: Tensor) -> Iterator[tuple[int, float]]:
    for number, test in enumerate(trace.tests):
        signs = test.detach()[accepted].sign().unique()
        if len(signs) == 1 and signs != 0:
            yield number, float(signs / test.detach().abs().mean())
