"""The partition defenses, each with Scheme A or B. docs/partition-smoothing.md describes every parameter."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

import sepbench
from sepbench import Auto, Count, Positive
from sepbench_defenses.neighbours.window import Window
from sepbench_defenses.objective import require_data
from sepbench_defenses.partition.arrays import Floats
from sepbench_defenses.partition.assembly import Options, assemble, gather
from sepbench_defenses.partition.carving import BallCarving
from sepbench_defenses.partition.classifier import Family
from sepbench_defenses.partition.cube import Cubes
from sepbench_defenses.partition.lattice import MAX_LATTICES, Lattices, lattices_needed
from sepbench_defenses.partition.lazy import LazyBalls
from sepbench_defenses.partition.learned import CELLS, EPOCHS, Margin, learn_cells
from sepbench_defenses.partition.lookup import Indexer, Lookup
from sepbench_defenses.partition.nearest import CommitteeSmoothing, voted
from sepbench_defenses.partition.net import Net, greedy_net, patience_for
from sepbench_defenses.partition.sampling import Sampler
from sepbench_verifiers.problems.norms import L2

Order: TypeAlias = Annotated[float, Field(ge=1)] | Literal["inf", "auto"]
Spacing: TypeAlias = Annotated[float, Field(ge=2)] | Auto
Edge: TypeAlias = Annotated[float, Field(ge=-1e30, le=1e30)]
Votes: TypeAlias = Annotated[int, Field(ge=1, le=100_000)] | Auto

_EXACT_SPACING = 4.0
_CHEAP_LATTICES = 64


def _check(threat: sepbench.Threat, dimension: int, **params: Any) -> None:
    """Refuse parameters that would have no effect."""
    if params["fallback"] and params["scheme"] == "B":
        raise sepbench.InputError("fallback: only Scheme A has empty cells to fall back from. Use scheme=A.")
    if params.get("patience", "auto") != "auto" and params["net"] != "online":
        raise sepbench.InputError("patience: only the online net stops early. Use net=online.")
    if params.get("net") == "learned" and params["project"]:
        raise sepbench.InputError("project: a net is learned in the input's own coordinates. Use net=greedy.")


@sepbench.defense("cube", check=_check)
def cube(
    setting: sepbench.Setting,
    *,
    scheme: Literal["A", "B"] = "A",
    diameter: Positive | Auto = "auto",
    project: Count | None = None,
    votes: Votes = "auto",
    unlabeled: Count | None = None,
    fallback: bool = False,
    p: Order = "auto",
    seats: Literal["shared", "own"] = "shared",
) -> sepbench.Classifier:
    """Partition smoothing: the base model's plurality over each cell of a randomly shifted grid."""
    order, chosen = _order(p, setting, project)

    def family_for(size: float, points: Floats) -> Family:
        return partial(Cubes.draw, points.shape[1], size, order)

    options = Options(scheme, diameter, project, votes, unlabeled, fallback, shared_seats=seats == "shared")
    return assemble(setting, options, family_for, order, chosen)


@sepbench.defense("ball-carving", check=_check)
def ball_carving(
    setting: sepbench.Setting,
    *,
    scheme: Literal["A", "B"] = "A",
    diameter: Positive | Auto = "auto",
    project: Count | None = None,
    votes: Votes = "auto",
    unlabeled: Count | None = None,
    fallback: bool = False,
    sampler: Sampler = "rejection",
    net: Literal["greedy", "online", "learned"] = "greedy",
    patience: Count | Auto = "auto",
    lookup: Lookup = "auto",
) -> sepbench.Classifier:
    """Partition smoothing: the base model's plurality over cells carved by balls around unlabeled data."""
    chosen: dict[str, float | int | str] = {}
    if net == "online" and patience == "auto":
        require_data(len(setting.validation), "validation")
        errors = int((setting.base(setting.validation.x) != setting.validation.y).sum())
        chosen["patience"] = patience = patience_for(max(1, errors) / len(setting.validation))
    limit = float(patience) if net == "online" else math.inf
    options = Options(scheme, diameter, project, votes, unlabeled, fallback)
    electorate = gather(setting, options)
    means = learn_cells(setting, electorate).means if net == "learned" else None

    def family_for(size: float, points: Floats) -> Family:
        indexer = Indexer.suited_to(points, size / 4, "auto")
        centres = greedy_net(points, size / 4, indexer, limit) if means is None else Net(means, indexer(means), 0)
        if lookup != "auto":  # The net is the same however it is built, so only queries pay for the choice.
            centres = replace(centres, index=Indexer.suited_to(points, size / 4, lookup)(centres.centres))
        return partial(BallCarving.draw, centres, size, sampler)

    return assemble(setting, options, family_for, 2, chosen, electorate)


@sepbench.defense("lipschitz", check=_check)
def lipschitz(
    setting: sepbench.Setting,
    *,
    scheme: Literal["A", "B"] = "A",
    diameter: Positive | Auto = "auto",
    project: Count | None = None,
    votes: Votes = "auto",
    unlabeled: Count | None = None,
    fallback: bool = False,
    p: Order = "auto",
    sampler: Sampler = "rejection",
    construction: Literal["auto", "lattice", "lazy"] = "auto",
    spacing: Spacing = "auto",
) -> sepbench.Classifier:
    """Partition smoothing: the base model's plurality over cells carved by balls placed uniformly in space."""
    order, chosen = _order(p, setting, project)
    dimension = project or setting.dimension
    cheap = lattices_needed(dimension, order, _EXACT_SPACING) <= _CHEAP_LATTICES
    if construction == "auto":
        # Such lattices give a cell the law that it has in the lazy partition, and are faster.
        alike = cheap and spacing == "auto"
        chosen["construction"] = construction = "lazy" if setting.threat.oblivious and not alike else "lattice"
    if construction == "lazy":
        _require_lazy(setting.threat, sampler)
    elif spacing == "auto":
        chosen["spacing"] = spacing = _EXACT_SPACING if cheap else 2.0
    if construction == "lattice":
        _require_lattices(dimension, order, float(spacing))

    def family_for(size: float, points: Floats) -> Family:
        if construction == "lazy":
            return partial(LazyBalls, dimension, size, order)
        if order == math.inf and spacing == 2:  # The first lattice's balls already tile space.
            return partial(Cubes.draw, dimension, size, order)
        return partial(Lattices.draw, dimension, size, order, float(spacing), sampler)

    return assemble(setting, Options(scheme, diameter, project, votes, unlabeled, fallback), family_for, order, chosen)


def _check_margin(threat: sepbench.Threat, dimension: int, **params: Any) -> None:
    if params["margin"] == "polyhedron" and (threat.norm != L2 or (params["radius"] == "auto" and not any(threat.eps))):
        raise sepbench.NotApplicable("margin=polyhedron learns for a positive radius in ℓ2. Use margin=bisector.")
    window = _window(params["low"], params["high"])
    if (not window.open or params["members"] > 1) and params["margin"] != "polyhedron":
        raise sepbench.InputError("low, high and members serve ℓ2 alone. Use margin=polyhedron with them.")
    if window.low >= window.high:
        raise sepbench.InputError(f"low={window.low:g} is not below high={window.high:g}. Use a wider window.")


def _window(low: float | None, high: float | None) -> Window:
    return Window(-math.inf if low is None else low, math.inf if high is None else high)


@sepbench.defense("voronoi", check=_check_margin)
def voronoi(
    setting: sepbench.Setting,
    *,
    scheme: Literal["A", "B"] = "A",
    cells: Annotated[int, Field(ge=2, le=4096)] = CELLS,
    epochs: Count = EPOCHS,
    radius: Positive | Auto = "auto",
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.0,
    votes: Votes = "auto",
    unlabeled: Count | None = None,
    margin: Margin = "bisector",
    warp: Annotated[float, Field(ge=0, le=8)] = 0.0,
    low: Edge | None = None,
    high: Edge | None = None,
    members: Annotated[int, Field(ge=1, le=8)] = 1,
) -> sepbench.Classifier:
    """Partition smoothing: the base model's plurality over the Voronoi cells of sites learned from its answers."""
    _check_margin(setting.threat, setting.dimension, margin=margin, radius=radius, low=low, high=high, members=members)
    if votes == "auto" and scheme == "A":
        # A sample of votes can turn a close cell, which then cuts the margins of all the points around it.
        votes = max(1, len(setting.unlabeled))
    electorate = gather(setting, Options(scheme, "auto", None, votes, unlabeled, fallback=False))
    window, smoothings = _window(low, high), []
    for own in (replace(electorate, seed=electorate.seed + member) for member in range(members)):
        partition = learn_cells(setting, own, cells, epochs, radius, jitter, warp, margin, window)
        smoothings.append(voted(partition, own, setting))
    return smoothings[0] if members == 1 else CommitteeSmoothing.of(smoothings)


def _order(p: Order, setting: sepbench.Setting, project: int | None) -> tuple[float, dict[str, float | int | str]]:
    """The norm in which cells are measured, and the record of it if it was left to us."""
    if p != "auto":
        return float(p), {}
    order = setting.threat.norm if project is None else 2.0  # A projection respects ℓ2 alone.
    return order, {"p": "inf" if order == math.inf else float(order)}


def _require_lazy(threat: sepbench.Threat, sampler: Sampler) -> None:
    if not threat.oblivious:
        raise sepbench.NotApplicable(
            "the lazy partition depends on the queries made, so it cannot face an adversary who knows the "
            "partition. Use --attack oblivious, or construction=lattice."
        )
    if sampler != "rejection":
        raise sepbench.NotApplicable(
            "hit-and-run needs all the balls around a cell, which the lazy partition never draws. "
            "Use sampler=rejection, or construction=lattice."
        )


def _require_lattices(dimension: int, p: float, spacing: float) -> None:
    needed = lattices_needed(dimension, p, spacing)
    if needed > MAX_LATTICES:
        amount = f"about {needed:.2g}" if needed < 1e300 else "over 1e+300"
        raise sepbench.NotApplicable(
            f"in {dimension} dimensions a point would need {amount} lattices of ℓ{p:g} balls, and the limit is "
            f"{MAX_LATTICES}. Use project=k, or the lazy construction with --attack oblivious."
        )
