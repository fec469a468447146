"""Proofs that no input of a region lies in a cell of a wrong label, for cells that are made of ℓ2 distances."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sepbench_verifiers.arrays import Floats, Ints
from sepbench_verifiers.methods.separable import TOLERANCE, Case, Rows, Space
from sepbench_verifiers.methods.work import Steps
from sepbench_verifiers.problems.norms import Norm
from sepbench_verifiers.problems.problems import Proved
from sepbench_verifiers.problems.regions import Regions
from sepbench_verifiers.proofs.files import digest, packed, proof_file

SHIELDS = 256
"""The most cells of a right label that are set against one of a wrong label."""
SHARES = (1.0, 0.7, 0.4, 0.2, 0.0)
"""Of the ball's price without a box, which are tried with single bisectors."""


@dataclass(frozen=True, eq=False)
class Cells:
    """An input has the label of the nearest of the `centres`; or, given a `radius`, of the first within that."""

    centres: Floats
    labels: Ints
    radius: float | None = None

    @cached_property
    def file(self) -> bytes:
        return packed({"centres": self.centres, "labels": self.labels, "radius": self.radius})

    @cached_property
    def _digest(self) -> str:
        return digest(self.file)

    def prove(self, region: Regions, label: int, target: int | None) -> Steps[bytes | None]:
        """A proof that one `region` has only that `label`, or nowhere the `target`. None if none is found.

        A cell is ruled out by its *shields*: the other cells that an input must not belong to, to be in it.
        """
        space, radius = Space(region), self.radius or 0.0
        centres = np.concatenate([self.centres - space.x, 0 * space.x[None]])
        apart, extent = np.linalg.norm(centres[:-1], axis=1), np.maximum(-space.low, space.high)
        ball = math.inf if region.norm.is_box else float(region.eps) * space.unit[extent > 0].max(initial=0)
        reach = min(float(np.linalg.norm(extent)), ball) * (1 + 1e-6) + 1e-6 * (radius + apart.min())
        near = apart <= (apart.min() + 2 * reach if self.radius is None else radius + reach)
        wrong = self.labels != label if target is None else self.labels == target
        # The cell after the last is what no ball holds. A ball that holds the whole region hides all later cells.
        last = np.flatnonzero(apart + reach < radius).min(initial=len(apart))
        rivals = np.flatnonzero(np.append(near & wrong, radius and target is None)[: last + 1])
        shields = np.flatnonzero(near & ~wrong)
        shields = shields[apart[shields].argsort(kind="stable")]
        found = self._by_bisectors(space, centres, rivals, shields)
        for rival in (each for each in rivals.tolist() if each not in found):
            own = (shields if self.radius is None else shields[shields < rival])[:SHIELDS]
            # Rows are sums of (squared distance − radius²): for a ball, its own alone and each shield's negative.
            if self.radius is None:
                signs = np.column_stack([np.ones(len(own)), -np.eye(len(own))])
            else:
                signs = np.diag(np.append(1.0, -np.ones(len(own))))[int(rival == len(apart)) :]
            used = centres[np.append(rival, own)]
            sizes = np.einsum("ij,ij->i", used, used)
            error = TOLERANCE * np.abs(signs) @ (sizes + radius**2 + reach**2)
            outcome = yield from Rows(
                space, signs @ (sizes - radius**2), -2 * signs @ used, error, signs.sum(1)
            ).decide()
            if not isinstance(outcome, Proved):
                return None
            found[rival] = [(case._replace(rows=case.rows @ signs), own) for case in outcome.proof or ()]
        return proof_file(self._digest, "", [_written(found, float(region.eps) ** space.power)])

    def _by_bisectors(
        self, space: Space, centres: Floats, rivals: Ints, shields: Ints
    ) -> dict[int, list[tuple[Case, Ints]]]:
        """The rivals that one shield each rules out, because the region lies on its side of their bisector."""
        found, sizes = {}, np.einsum("ij,ij->i", centres, centres)
        for shield, share in ((shield, share) for shield in shields[:4, None] for share in SHARES):
            chosen = np.array(
                [each for each in rivals[rivals < len(self.labels)].tolist() if each not in found], dtype=np.int64
            )
            chosen = chosen if self.radius is None else chosen[chosen > shield]
            slope, prices = 2 * (centres[shield] - centres[chosen]), np.zeros((len(chosen), 1))
            if space.cost.any():
                gains = np.abs(slope) * (space.low < space.high) / space.cost ** (1 / space.power)
                prices += share / space.power * np.linalg.norm(gains, Norm(space.power).dual, 1, True)
            least = space.cheapest(slope, 0.0, prices, space.low, space.high)[1] + sizes[chosen] - sizes[shield]
            closed = least > 4 * TOLERANCE * (sizes[chosen] + sizes[shield] + (self.radius or 0) ** 2 + prices[:, 0])
            for rival, price in zip(chosen[closed].tolist(), prices[closed, 0].tolist(), strict=True):
                found[rival] = [(Case(-1, 0.0, _BISECTOR, price), shield)]
        return found


_BISECTOR = np.array([1.0, -1.0])


def _written(found: dict[int, list[tuple[Case, Ints]]], cost: float) -> dict[str, Any]:
    """The `rows` of each case are the weights of its cell and then, negated, of its shields."""
    cases, shields = zip(*(each for listed in found.values() for each in listed), strict=True) if found else ((), ())
    return {
        "cells": np.array(list(found), dtype=np.int64),
        "feature": np.array([case.feature for case in cases], dtype=np.int64),
        "edge": np.array([case.edge for case in cases], dtype=np.float64),
        "ball": np.array([case.ball / cost for case in cases], dtype=np.float64),
        "own": np.array([case.rows[0] for case in cases], dtype=np.float64),
        "shields": np.array([np.count_nonzero(case.rows[1:]) for case in cases], dtype=np.int64),
        "shield": np.concatenate(
            [np.zeros(0, np.int64), *(own[case.rows[1:] != 0] for case, own in zip(cases, shields, strict=True))]
        ),
        "weight": -np.concatenate([np.zeros(0), *(case.rows[1:][case.rows[1:] != 0] for case in cases)]),
    }
