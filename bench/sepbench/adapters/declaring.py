"""Settles how a model is read: as declared, and else plainly, unless the clean points speak against that."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from sepbench.adapters.calls import Call, first_that_runs, joined
from sepbench.adapters.columns import feeds, left_out, missing_columns
from sepbench.adapters.feeds import Units, own_layout, white_of
from sepbench.adapters.original import Original
from sepbench.adapters.outputs import Output
from sepbench.adapters.probe import ROWS, Probe, refusing, sample
from sepbench.adapters.readings import FEWEST, LAYOUTS, Reading, is_clearly_better, is_competent, lead
from sepbench.adapters.verdicts import ByLabels, ByScores, Verdict, other_orders, verdicts
from sepbench.contracts.cost import Cost
from sepbench.contracts.errors import InputError, ambiguous, suggest
from sepbench.contracts.model import rows_for

HALVINGS = 12
SLIGHT = 0.1
"""A scaling that shifts and stretches every feature by less than this leaves nothing to ask about."""


@dataclass(frozen=True, eq=False)
class Trial:
    """The original under one reading of its input, on as many clean points as its `cost` allows."""

    reading: Reading
    call: Call
    probe: Probe
    cost: Cost

    @cached_property
    def clean(self) -> dict[Output, Any]:
        x = self.probe.rows.x
        with refusing(f"{self.probe.who} fails on the test points."):
            pieces = [self.call(piece, self.call.outputs) for piece in x.split(rows_for(self.cost, x.shape[1]))]
        return dict(zip(self.call.outputs, map(joined, zip(*pieces, strict=True)), strict=True))

    def beside(self, output: Output) -> dict[Output, Any]:
        """Each output far from the data, and ever nearer to where `output` changes between two clean points."""
        x, seen = sample(self.probe.rows, 32, 4 * HALVINGS * self.cost.operations).x, []

        def level(inputs: Tensor) -> Tensor:
            seen.append(self.call(inputs, self.call.outputs))
            scores: Tensor = seen[-1][self.call.outputs.index(output)]
            return (scores.argmax(1) if output.width > 1 else scores[:, 0]).to(x.device)

        start = level(x)
        for far in (-x, 4 * x, -4 * x):
            with suppress(Exception):  # A model may reject inputs that it was not made for.
                level(far)
        low, high = x, x[start.argsort().flip(0)[start.argsort().argsort()]]
        with suppress(Exception):
            for _ in range(HALVINGS):
                middle = self.probe.between(low, high)
                same = (level(middle) == start)[:, None]
                low, high = middle.where(same, low), high.where(same, middle)
        return dict(zip(self.call.outputs, map(joined, zip(*seen, strict=True)), strict=True))


@dataclass(frozen=True, eq=False)
class Candidate:
    """One whole reading. `fitted` of its classes were placed to suit the clean points."""

    trial: Trial
    verdict: Verdict
    fitted: int = 0

    @cached_property
    def labels(self) -> Tensor:
        """At the clean points."""
        return self.verdict(self.part).to(self.trial.probe.rows.y.device)

    @property
    def part(self) -> Any:
        return self.trial.clean[self.verdict.output]

    @property
    def right(self) -> Tensor:
        return self.labels == self.trial.probe.rows.y

    @property
    def reading(self) -> Reading:
        """The arguments that pick it."""
        verdict, order = self.verdict, self.verdict.classes.order
        if isinstance(verdict, ByLabels) and verdict.open and verdict.answers == verdict.classes.names:
            numbers = range(max(map(int, order)) + 1) if all(name.isdecimal() for name in order) else order
            order = tuple(map(str, numbers)) if len(numbers) > len(order) else order
        output = verdict.output.name if len(self.trial.call.outputs) > 1 else None
        threshold = verdict.threshold if isinstance(verdict, ByScores) else None
        return replace(self.trial.reading, classes=order, output=output, threshold=threshold)


def declare(original: Original, probe: Probe, declared: Reading, *, native: bool) -> Candidate:
    """The one reading that is left, or a refusal that names the readings and the arguments that pick them.

    A `native` model was written for sepbench's flat features and numbered classes, so nothing about it is in doubt.
    """
    declared = declared.over(original.reading)
    trials = _trials(original, probe, declared, flat=native or original.forms[0] != "tensor")
    first = next(trials)
    candidates = _candidates(original, first, declared, native=native)
    plain = next(candidates)
    doubted = declared.scaled is None and _is_rescaled(probe)
    if native or (int((~plain.right).sum()) < FEWEST and not doubted):
        return plain
    rivals = list(candidates)
    for trial in trials:
        with suppress(InputError):
            rivals += _candidates(original, trial, declared, native=False)
    _refuse_if_rivalled(plain, rivals, doubted=doubted)
    return plain


def _refuse_if_rivalled(plain: Candidate, rivals: list[Candidate], *, doubted: bool) -> None:
    probe, own = plain.trial.probe, plain.reading
    y = probe.rows.y
    if not probe.schema.decoded and is_competent(plain.right, y):
        # Brighter pixels only drown a ReLU network's biases, which can help one that works on the user's own rows.
        rivals = [rival for rival in rivals if (rival.reading.pixels or 1) <= (own.pixels or 1)]
    live = [rival for rival in rivals if is_clearly_better(rival.right, plain.right, y, rival.fitted)]
    if not live and doubted:
        # Data is scaled as often for the model's sake as for ε's, so here the plain reading needs evidence of its own.
        scaled = [rival for rival in rivals if rival.reading.apart_from(own) == Reading(scaled=True)]
        live = [rival for rival in scaled if is_competent(rival.right, y) and lead(plain.right, rival.right) < 2]
    if not live:
        return
    best = max(live, key=lambda rival: int(rival.right.sum()) - rival.fitted)
    best = min(
        (rival for rival in live if lead(best.right, rival.right) < 1),
        key=lambda rival: str(rival.reading.apart_from(own)).count("="),
    )
    readings = {}
    for one, other in ((best, plain), (plain, best)):
        picks = one.reading.apart_from(other.reading)
        picks = picks if str(picks) else Reading(classes=one.reading.classes)
        readings[str(picks)] = f"{picks.meaning} ({int(one.right.sum())} of {len(y)} clean points are then right)"
    raise ambiguous(f"{probe.who} can be read in two ways.", readings)


def _trials(original: Original, probe: Probe, declared: Reading, *, flat: bool) -> Iterator[Trial]:
    """The plain reading of the input, and then its rivals that run. A layout that alone runs is the plain one."""
    layout = own_layout(probe)
    layouts = [layout and declared.layout] if declared.layout or not layout else sorted(LAYOUTS, key=layout.__ne__)
    scaled = [False, True] if declared.scaled is None and probe.schema.scales else [declared.scaled]
    pixels: list[float | None] = [declared.pixels]
    if declared.pixels is None and len(probe.shape) > 1 and not probe.schema.scales:
        white = white_of(Units(probe.schema).values(probe.rows.x[:256]))
        pixels = [white, 256 - white] if white else pixels
    faults, cost = list[InputError](), None
    for choice in product(scaled, pixels, layouts):
        if faults and cost is None and choice[:2] != (scaled[0], pixels[0]):
            break
        reading = replace(declared, scaled=choice[0], pixels=choice[1], layout=choice[2])
        try:
            call = first_that_runs(original.answer, feeds(original, probe, reading, flat=flat), probe)
        except InputError as fault:
            faults.append(fault)
            continue
        if cost is None:
            cost = _cost(original, call, probe)
            probe = replace(probe, rows=sample(probe.rows, ROWS, cost.operations))
        yield Trial(reading, call, probe, cost)
    if cost is None:
        if (absent := missing_columns(original, probe.schema)) and not declared.columns and "fails" in str(faults[0]):
            known, hint = list(probe.schema.names[:12]), left_out(probe.schema)
            raise probe.refusal(f"was fitted on the columns {absent[:6]}, which the data lacks: it has {known}.{hint}")
        raise faults[0]


def _candidates(original: Original, trial: Trial, declared: Reading, *, native: bool) -> Iterator[Candidate]:
    """The plain reading of the output, and then its rivals."""
    found, faults = {}, []
    for output in _named(trial, declared):
        try:
            beside = _beside(trial, output)
            found[output] = verdicts(original, output, trial.clean[output], beside, trial.probe, declared)
        except InputError as fault:
            faults.append(fault)
    if not found:
        raise faults[0]
    plain = _plain_output(list(found), trial, native=native)
    for verdict in (verdict for output in sorted(found, key=plain.__ne__) for verdict in found[output]):
        yield (candidate := Candidate(trial, verdict))
        if not declared.classes:
            yield from (Candidate(trial, *other) for other in other_orders(verdict, candidate.part, trial.probe))


def _beside(trial: Trial, output: Output) -> Callable[[], Any]:
    return lambda: trial.beside(output)[output]


def _named(trial: Trial, declared: Reading) -> list[Output]:
    outputs = list(trial.call.outputs)
    if declared.output is None:
        return outputs
    named = [output for output in outputs if output.name == declared.output]
    if not named:
        hint = suggest(declared.output, [each.name for each in outputs]) if outputs[0].name else "It has only one."
        raise trial.probe.refusal(f"has no output {declared.output!r}. {hint}")
    return named


def _plain_output(outputs: list[Output], trial: Trial, *, native: bool) -> Output:
    """The one called logits, or else the only one that fits the data's classes and does not repeat another."""
    classes = len(trial.probe.class_names)
    if logits := [output for output in outputs if output.route[-1:] == ("logits",)]:
        outputs = logits
    if fitting := [output for output in outputs if output.width and max(2, output.width) == classes]:
        outputs = [*fitting, *(output for output in outputs if not output.width)]
    first, *others = sorted(outputs, key=lambda output: (not output.width, output.width == 1))
    if others and first.width:
        values = trial.beside(first)
        others = [other for other in others if not _repeats(values[first], values[other])]
    if others and not native:
        readings = {f"output={output.name}": "that one decides" for output in (first, *others)}
        raise ambiguous(f"{trial.probe.who} has several outputs that could be its answer.", readings)
    return first


def _repeats(scores: Tensor, other: Any) -> bool:
    """Whether `other` says no more than `scores`: their probabilities, their highest one, or its place."""
    scores = scores.double().cpu()
    if not isinstance(other, Tensor):
        places = [scores.argmax(1)] if scores.shape[1] > 1 else [scores[:, 0] > level for level in (0, 0.5)]
        return any((each.numpy() == other).all() for each in places)

    def forms(each: Tensor) -> list[Tensor]:
        chances = each.softmax(1) if each.shape[1] > 1 else each.sigmoid()
        return [part for whole in (each, chances) for part in (whole, whole.amax(1, keepdim=True), whole[:, -1:])]

    other = other.double().cpu()
    pairs = [*product(forms(scores), [other]), *product([scores, scores.softmax(1)], forms(other)[::3])]
    return any(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-4, equal_nan=True) for a, b in pairs if a.std() > 0)


def _is_rescaled(probe: Probe) -> bool:
    """Whether `scale` has changed the values more than slightly. Normalised images were made for their model."""
    spread, shift = Units(probe.schema).affine(probe.rows.x.shape[1])
    return probe.schema.decimals is not None and bool(((spread - 1).abs().maximum(shift.abs()) > SLIGHT).any())


def _cost(original: Original, call: Call, probe: Probe) -> Cost:
    """Counted where torch does the work, and guessed for the rest."""
    guess = Cost.guessed(probe.rows.x.shape[1], original.operations)
    if original.estimator is not None:
        return guess
    cost = Cost.counted(lambda x: call(x, ()), probe.batch(2))
    return replace(cost, operations=max(cost.operations, original.operations or 0))
