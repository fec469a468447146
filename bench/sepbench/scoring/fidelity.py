"""Holds the network that verifiers read against the user's own model, wherever a proof could rest on it."""

from collections.abc import Iterator
from contextlib import contextmanager

from sepbench.contracts.moves import Moves
from sepbench.contracts.randomness import generator_for
from sepbench.contracts.task import Split
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.work import affordable, chunks


@contextmanager
def held_to_original(contestant: Contestant | None, points: Split) -> Iterator[None]:
    """Raises `Unfaithful` if they differ at a random point of a ball, or at any input that is judged meanwhile."""
    model = None if contestant is None else contestant.model
    if contestant is None or model is None or model.adapted.compared is None:
        yield
        return
    setting, generator = contestant.setting, generator_for("fidelity")
    threat, points = setting.threat, points[: max(1, affordable(len(points), setting))]
    with model.compared():
        for rows in chunks(len(points), setting.dimension):
            moves = Moves.of(points[rows], threat, setting.box)
            for eps in {threat.reach, threat.eps[len(threat.eps) // 2]}:
                delta = eps * threat.norm.sample(len(moves), setting.dimension, generator).to(moves.x.device)
                model(moves.shrink(moves.x + (delta if moves.unit is None else delta * moves.unit), eps))
        yield
