"""The `pruned-nn` defense: the classifier from the proof of Lemma 7, built on training data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import sepbench
from sepbench import Auto, Count, NonNegative
from sepbench_defenses.baselines.nearest.approach import approach
from sepbench_defenses.baselines.splitting import by_radius, sharpen
from sepbench_defenses.bracket import Bracket, Searched
from sepbench_defenses.neighbours.euclidean import Voronoi
from sepbench_defenses.neighbours.other_norms import search_sites
from sepbench_defenses.neighbours.sites import Sites
from sepbench_defenses.objective import Objective, require_data, subsample
from sepbench_verifiers.problems.regions import Regions

AUTO_POINTS = 4000
AUTO_EDGES = 500_000


@dataclass(frozen=True)
class PrunedNeighbour:
    sites: Sites
    searcher: Searched
    tuned: Mapping[str, float | int]

    def __call__(self, x: Tensor) -> Tensor:
        return self.sites(x)

    def certify(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> sepbench.Certificate | None:
        return self.searcher.certify(x, y, threat) if threat.norm == self.sites.norm else None

    def candidates(self, x: Tensor, y: Tensor, threat: sepbench.Threat) -> Tensor:
        if threat.norm != self.sites.norm:
            return Bracket.empty(x).candidate
        return self.searcher.candidates(x, y, threat)

    def chosen(self) -> Mapping[str, float | int]:
        return self.tuned

    def statistics(self, x: Tensor) -> Mapping[str, float]:
        return {"kept_points": len(self.sites.y)}


class EuclideanNeighbour(PrunedNeighbour):
    """In ℓ2 the cells are polyhedra, and their search knows the whole threat model."""

    def search_within(
        self, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat
    ) -> tuple[sepbench.Certificate, Tensor]:
        return self.searcher.search_within(moves, y, threat)


@sepbench.defense("pruned-nn")
def pruned_nn(
    setting: sepbench.Setting, *, eps: NonNegative | Auto = "auto", points: Count | Auto = "auto"
) -> sepbench.Classifier:
    """Nearest neighbour after dropping a minimum vertex cover of the training conflicts; uses labels, not the model.

    Kept points of different classes are more than 2·`eps` apart. At most `points` training points are used.
    """
    require_data(len(setting.train), "training")
    data = setting.train[subsample(setting.train.x, AUTO_POINTS if points == "auto" else points)]
    prune = partial(_prune_what_fits if points == "auto" else _prune_all, data, setting)
    radius, (sites, used) = _tune(prune, setting) if eps == "auto" else (eps, prune(eps))
    tuned = {name: value for name, given, value in (("eps", eps, radius), ("points", points, used)) if given == "auto"}
    if sites.euclidean:
        return EuclideanNeighbour(sites, Searched(partial(search_sites, sites), setting.box), tuned)
    return PrunedNeighbour(sites, Searched(partial(_bracket, sites), setting.box), tuned)


def _prune(data: sepbench.Split, setting: sepbench.Setting, eps: float, **limit: int) -> tuple[Sites, int]:
    norm = setting.threat.norm
    cover = sepbench.vertex_cover(sepbench.conflicts(data.x, data.y, eps, norm, box=setting.box, **limit), len(data))
    kept = data[torch.from_numpy(~cover.members).to(data.y.device)]
    return Sites(kept.x.double(), kept.y, norm), len(data)


def _prune_all(data: sepbench.Split, setting: sepbench.Setting, eps: float) -> tuple[Sites, int]:
    try:
        return _prune(data, setting, eps)
    except sepbench.TooDense:
        raise sepbench.NotApplicable(
            f"the conflict graph of {len(data):,} training points at eps={eps:g} does not fit in memory. "
            "Use pruned-nn:points=auto, or a smaller eps."
        ) from None


def _prune_what_fits(data: sepbench.Split, setting: sepbench.Setting, eps: float) -> tuple[Sites, int]:
    """Halve the data until its conflict graph is quick to match."""
    try:
        return _prune(data, setting, eps, max_edges=AUTO_EDGES)
    except sepbench.TooDense:
        return _prune_what_fits(data[: len(data) // 2], setting, eps)


def _tune(prune: Callable[[float], tuple[Sites, int]], setting: sepbench.Setting) -> tuple[float, tuple[Sites, int]]:
    """Prune at 0 and at each ε of the threat, and keep the best by a quick bound on the radius."""
    objective = Objective.of(setting, "eps")
    sample = objective.points

    def score(trial: tuple[float, tuple[Sites, int]]) -> float:
        sites = trial[1][0]
        if sites.euclidean:
            radius = Voronoi(sites).lower_bounds(sample.x.double(), sample.y, 4).amin(1)
        else:
            radius = sites.radius(sample.x.double(), sample.y, sites.norm)
        return objective(sites(sample.x) == sample.y, radius)

    return min(((eps, prune(eps)) for eps in sorted({0.0, *setting.threat.eps})), key=score)


def _bracket(sites: Sites, moves: sepbench.Moves, y: Tensor, threat: sepbench.Threat) -> Bracket:
    x, box = moves.x, moves.box

    def check(regions: Regions, labels: Tensor) -> Tensor:
        safe = by_radius(sites.radius, regions, labels)
        if box is not None and box.fixed:  # The triangle inequality cannot see that most of each distance stays.
            left = regions[~safe]
            safe[~safe] = sites.holds(left.x + left.low, left.x + left.high, labels[~safe])
        return safe

    return sharpen(approach(sites, moves, y, threat), check, sites, x, y, threat, box)
