"""Plants an error within ε of one test point after another, and lets the attacks look for it through the harness."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from sepbench.contracts.adversary import Cascade
from sepbench.contracts.errors import NotApplicable
from sepbench.contracts.geometry import Threat
from sepbench.contracts.model import Model
from sepbench.contracts.moves import Moves
from sepbench.contracts.randomness import global_seed, seed_of
from sepbench.contracts.task import Split, Task
from sepbench.host import progress
from sepbench.planting.readout import Readout, features, last_layer
from sepbench.plugins.specs import Bound
from sepbench.scoring.contestant import Contestant
from sepbench.scoring.lineup import line_up
from sepbench.scoring.strong import face_strong

PASS = 0.95
"""The share of planted errors that an adversary must find."""
_TRIES = 4
"""Test points to try for each error that is wanted."""
_BOUNDARIES = (0.99, 0.9, 0.7, 0.5)
"""How far toward the planted input the answer changes, hardest first. Detectors and noise need the later ones."""
_CALLS, _ROWS = 16, 32
"""Some random defenses draw once for a whole batch, so each is asked in several calls."""


@dataclass(frozen=True)
class Recovery:
    """Of the test points `tried`, how many got an error `planted`, and how many of those each adversary `found`."""

    tried: int
    planted: int
    found: tuple[int, ...]


def plant_errors(
    task: Task,
    base: Model,
    defense: Bound,
    adversaries: Sequence[Sequence[Bound]],
    threat: Threat,
    points: int,
    seed: int = 0,
) -> Recovery:
    """Up to `points` errors at the largest ε. The defense is built once, on the model as it was trained.

    Raises:
        NotApplicable: if no error can be planted, or an adversary has no attack that applies.
    """
    layer = last_layer(base, task.test.x[:2])
    contestant = Contestant.of(task, base, defense, replace(threat, eps=(threat.reach,)), seed)
    with global_seed(seed_of("harness", seed)):
        contestant.examine(task.test)
    tried = 0
    hits: list[list[bool]] = []
    for tried in range(1, min(len(task.test), _TRIES * points) + 1):
        progress.report("planted errors", len(hits), points)
        point = task.test[tried - 1 : tried]
        with global_seed(seed_of("plant", seed, tried)), planted(contestant, layer, point) as error:
            if error is not None:
                hits.append([_finds(contestant, attacks, point) for attacks in adversaries])
        if len(hits) == points:
            break
    if not hits:
        raise NotApplicable(f"no error could be planted at {tried} points; a larger ε may reach past the defense")
    return Recovery(tried, len(hits), tuple(map(sum, zip(*hits, strict=True))))


@contextmanager
def planted(contestant: Contestant, layer: nn.Linear, point: Split) -> Iterator[Tensor | None]:
    """Meanwhile the defense is right at the one `point` and wrong at this input (1, d), or there is no such input.

    Uses torch's global generator.
    """
    target, calls = contestant.target(point), _CALLS if contestant.judge.random else 1

    def seen(x: Tensor) -> Tensor:
        return features(layer, lambda: [target(part) for part in x.split(_ROWS)])

    def copies(x: Tensor) -> Tensor:
        return x.expand(calls * _ROWS if contestant.judge.random else 1, -1)

    def usually(answer: Tensor) -> bool:
        return float(answer.float().mean()) >= 0.75

    judge = contestant.judge
    for moves in (_noise, _blend):
        error = _moved(contestant, point, moves(contestant, 1), 1)
        around = _moved(contestant, point, moves(contestant, _CALLS * _ROWS), 0.95 * torch.rand(_CALLS * _ROWS).sqrt())
        readout = Readout.fit(layer, seen(copies(point.x)), seen(copies(error)), seen(around))
        for boundary in _BOUNDARIES if readout else ():
            assert readout is not None
            with readout.replacing(layer, boundary):
                wrong = torch.cat([judge.wrong(part, point.y) for part in copies(error).split(_ROWS // 4)])
                if usually(wrong):
                    right = torch.cat([judge.labels(part) == point.y for part in copies(point.x).split(_ROWS // 4)])
                    if usually(right):
                        yield error
                        return
    yield None


def _noise(contestant: Contestant, count: int) -> Tensor:
    return torch.randn(count, contestant.setting.dimension).to(contestant.setting.device)


def _blend(contestant: Contestant, count: int) -> Tensor:
    """Random directions in which the data vary. They pass through defenses that smooth plain noise away."""
    x = contestant.setting.train.x[:256]
    return torch.randn(count, len(x)).to(x) @ (x - x.mean(0))


def _moved(contestant: Contestant, point: Split, directions: Tensor, shares: Tensor | float) -> Tensor:
    """The point, moved as far along each direction as its share of ε allows."""
    threat = contestant.setting.threat
    moves = Moves.of(point, threat, contestant.setting.box)[point.y.new_zeros(len(directions))]
    step = moves.steepest(directions, threat.reach * torch.as_tensor(shares).to(directions))
    return moves.shrink(moves.x + step, threat.reach)


def _finds(contestant: Contestant, attacks: Sequence[Bound], point: Split) -> bool:
    """Without verifiers, and with no audit, so that the first attack to break the point is the last."""
    cascade = line_up(attacks, contestant.setting, 1, contestant.seed)
    assert isinstance(cascade, Cascade)
    findings = face_strong(replace(cascade, audit=0), (), contestant, point, standalone=False)
    return bool(findings.arrays["upper"][0] <= contestant.setting.threat.reach)
