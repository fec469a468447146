"""The floor from every labelled point of a dataset, computed once and kept in the cache folder."""

import hashlib
import math
from contextlib import ExitStack, suppress
from dataclasses import astuple, replace
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from sepbench.contracts.box import Box
from sepbench.contracts.geometry import Threat
from sepbench.contracts.task import Split, Task, digest_of
from sepbench.host.cache import cache_folder
from sepbench.host.files import write_atomic
from sepbench.host.progress import report
from sepbench.host.quiet import checkpoint
from sepbench.separation.estimate import Separation, separation_of
from sepbench.separation.graph import PILOT, TooDense, conflicts_among, movable, pilot_edges
from sepbench.separation.pairs import SPARSE, suits_a_tree
from sepbench.separation.points import Points
from sepbench_verifiers.problems.norms import L2

MAX_EDGES = 2_000_000
"""Enough for every pair of 2,000 points, and matched in about a second."""
MAX_WORK = 3e12
"""Multiply-adds, or their cost in other steps: at most two minutes of one core, and enough for Fashion-MNIST."""
MAX_TREE_POINTS = 1_000_000
_PAIR_OVERHEAD = 50
_ONE_BY_ONE = 100
"""Measuring a feature of one pair costs about as much as this many multiply-adds of a matrix product."""

_STORED = TypeAdapter(Separation)
_known: dict[str, Separation] = {}


def floor_of_all(task: Task, threat: Threat, *, relaxed: bool = False) -> Separation:
    """Ŝ(2ε) on the training, validation and test points together, at the threat's largest ε.

    Past `MAX_EDGES` conflicts or `MAX_WORK`, it is that of a seeded subsample, whose size is `n`. This estimates the
    distribution's floor. It is no bound on the points that a row scores.
    """
    relaxed = relaxed and task.classes > 2
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    bounds = None if task.test.bounds is None else digest_of(task.test.bounds)
    scale = (threat.reach, threat.conflict_scale, threat.norm, astuple(threat.rules), bounds)
    identity = (task.digest, task.box.key if task.box else None, scale, relaxed, sources)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    if key not in _known:
        path = cache_folder() / "floors" / f"{key}.json"
        with ExitStack() as stack:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.callback(_wait_for(FileLock(path.with_suffix(".lock"))).release)
            try:
                _known[key] = _STORED.validate_json(path.read_bytes())
            except (OSError, ValueError):
                report("floor of all data")
                _known[key] = _compute(Points.of(_labelled(task)), threat, task.box, relaxed=relaxed)
                with suppress(OSError):
                    write_atomic(path, _STORED.dump_json(_known[key]))
    return _known[key]


def _wait_for(lock: FileLock) -> FileLock:
    while True:
        with suppress(Timeout):
            lock.acquire(timeout=0.1, poll_interval=0.02)
            return lock
        checkpoint()


def _labelled(task: Task) -> list[Split]:
    """The points of `Task.labelled`, without the copy that joining the splits would make."""
    if task.test.bounds is not None:
        return [task.test]
    splits = list({id(split): split for split in (task.train, task.validation, task.test)}.values())
    return [task.rows] if task.rows is not None and len(task.rows) == sum(map(len, splits)) else splits


def _compute(points: Points, threat: Threat, box: Box | None, *, relaxed: bool) -> Separation:
    count = _affordable(points, threat, box)
    while True:
        try:
            edges = conflicts_among(points.sample(count), threat, box, MAX_EDGES)
        except TooDense:
            count = count * 2 // 3
        else:
            return separation_of(edges, count, threat.reach, relaxed=relaxed)


def _affordable(points: Points, threat: Threat, box: Box | None) -> int:
    """How many points the limits allow, going by counts in a pilot sample, which are the same on any machine."""
    n, d = len(points), points.dimension
    if n <= PILOT:
        return n
    edges = pilot_edges(points, threat, box)
    n = min(n, int(PILOT * math.sqrt(MAX_EDGES / edges)) if edges > 100 else n)
    per_pair = float(d + _PAIR_OVERHEAD)
    if threat.norm != L2:  # Pairs are sieved in ℓ2, and those left are measured.
        sieve = replace(threat, norm=L2).at(threat.reach * threat.norm.ratio(L2, d))
        sieved = pilot_edges(points, sieve, None) / (PILOT**2 / 2)
        per_pair += min(sieved, SPARSE) * _ONE_BY_ONE * d
    affordable = max(PILOT, int(math.sqrt(2 * MAX_WORK / per_pair)))
    free = len(movable(d, box))
    if suits_a_tree(min(n, affordable), free):  # A query then visits about 4·2^d points.
        affordable = max(affordable, int(min(MAX_TREE_POINTS, 2 * MAX_WORK / (_ONE_BY_ONE * (free + 1) * 2**free))))
    return min(n, affordable)
