"""What is tried before any work: that the original answers, and that its translation is true to it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sepbench.adapters.answering import Answering
from sepbench.adapters.declaring import Candidate
from sepbench.adapters.layers import Batches
from sepbench.adapters.original import Original
from sepbench.adapters.probe import Probe, refusing, sample, summary
from sepbench.adapters.translating import COPY, Comparison, network_of
from sepbench.contracts.cost import Cost
from sepbench.contracts.errors import Unfaithful
from sepbench.contracts.model import VOID, rows_for
from sepbench.contracts.own_rows import OwnRows
from sepbench.contracts.task import Split

COMPARED = 16


@dataclass(frozen=True)
class Checked:
    """A `network` with a `flag`, or one that is not `exact`, may guide attacks and proves nothing."""

    network: nn.Sequential | None = None
    exact: bool = False
    comparison: Comparison | None = None
    flag: str = ""
    reason: str = ""
    """Why there is no network, or why it is flagged, as a clause."""


def check_answers(read: Candidate, original: Answering, test: Split) -> None:
    """Refuse a model that has no answer at a test point or near one, or whose answers no feature can carry."""
    probe = read.trial.probe
    _check_gaps(original, test, probe)
    if (read.labels == VOID).any():
        raise probe.refusal("returns NaN scores at test points. Check its weights, and the range of inputs it expects.")
    _check_twins(original, probe)
    _check_moves(original, probe)


def _check_gaps(original: Answering, test: Split, probe: Probe) -> None:
    markers = [column.marker for column in probe.schema.columns if column.marker is not None]
    if markers and len(gapped := test.x[test.x[:, markers].any(1)][:64]):
        with refusing(f"{probe.who} does not take missing cells. Fill them as in its training."):
            if (original(gapped) == VOID).any():
                raise ValueError("its scores are NaN.")


def _check_twins(original: Answering, probe: Probe) -> None:
    """Rows with the same features are one point to sepbench, so the first and the last of them must be to the model."""
    feed, own = original.call.feed, original.call.feed.units.own
    if own is None or not len(twins := own.twins()[: len(probe.rows)]):
        return
    backward = replace(feed.units, own=OwnRows(own.x.flip(0), own.values, own.rows[::-1]))
    other = replace(original, call=replace(original.call, feed=replace(feed, units=backward)))
    if not torch.equal(original(twins.to(probe.rows.x)), other(twins.to(probe.rows.x))):
        raise probe.refusal("tells apart rows that differ only beyond float32's seven digits. Centre such columns.")


def _check_moves(original: Answering, probe: Probe) -> None:
    x = probe.batch(8)
    moved = probe.between(x, probe.between(x, probe.between(x, x.roll(3, 0))))
    if (error := _failure(original, moved)) is None:
        return
    places = torch.arange(x.shape[1], device=x.device)
    numbers = {each.name: each.features.start for each in probe.schema.columns if each.kind == "number"}
    stuck = [str(name) for name, place in numbers.items() if _failure(original, moved.where(places == place, x))]
    remedy = f"If they hold codes, keep them still with fixed={'+'.join(stuck)}. " * bool(stuck)
    raise probe.refusal(f"fails when an attack moves {', '.join(stuck) or 'a point'}. {remedy}{summary(error)}")


def poor_accuracy(read: Candidate) -> tuple[str, ...]:
    """A warning, if the model does no better than a constant answer and no other reading explains it."""
    probe, right = read.trial.probe, int(read.right.sum())
    # Where the points are all of one class, a constant answer is perfect, so half of them must do.
    constant, n = int(probe.rows.y.bincount().max()), len(probe.rows)
    if right > (constant if constant < n else (n - 1) // 2):
        return ()
    low, high = (float(end) for end in torch.aminmax(probe.schema.unscale(probe.rows.x)))
    return (
        f"{probe.who} gets {right} of {n} clean points right, no more than a constant answer, and is scored as it is. "
        f"The data spans [{low:.3g}, {high:.3g}]. Were its weights loaded, and is its normalisation inside it?",
    )


def check_translations(model: Original, original: Answering, probe: Probe) -> Checked:
    """The first translation that agrees with the original, or else the first that runs."""
    found = []
    for translation in model.translations:
        try:
            network = network_of(translation, original, probe)
            if network is None or translation.approximate:
                return Checked(network)
            cost = Cost.counted(network, probe.batch(2))
            x = sample(probe.rows, COMPARED, 64 * cost.operations).x
            if not torch.equal(network(x.clone()).nan_to_num(), network(x.clone()).nan_to_num()):
                return Checked(network, exact=True)  # The harness has its own rules for what is random or remembers.
            comparison = Comparison.of(translation, original, network, x)
            # What is called in batches of a fixed size, or cannot branch, needs no trial of a large one.
            branches = comparison.own and not any(isinstance(part, Batches) for part in network.modules())
            for batch in _batches(x, probe, cost)[: None if branches else -1]:
                comparison(batch)
            return Checked(network, exact=True, comparison=comparison)
        except Unfaithful as fault:
            reason = "its translation to torch disagrees with it" if fault.flag == COPY else ""
            found.append(Checked(network, flag=fault.flag, reason=reason))
        except Exception as error:
            if translation.module is not model.answer:
                found.append(Checked(reason=f"its translation to torch fails ({summary(error)})"))
    return max(found, key=lambda each: each.network is not None, default=Checked(reason=model.untranslated))


def _batches(x: Tensor, probe: Probe, cost: Cost) -> list[Tensor]:
    """Clean points and points between them, in small batches and in the largest that the model will be given."""
    between = probe.between(x, x.roll(1, 0))
    largest = min(rows_for(cost, x.shape[1]), max(len(x), int(2**32 / cost.operations)))
    return [x, between, x.flip(0)[:2], torch.cat([x[len(x) // 2 :], probe.batch(largest)])[:largest]]


def _failure(original: Answering, x: Tensor) -> Exception | None:
    try:
        original(x)
    except Exception as error:
        return error
    return None
