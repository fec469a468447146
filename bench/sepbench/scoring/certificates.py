"""Accepts proofs, and decides which points they prove at each ε."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sepbench.contracts.errors import NotApplicable, PluginError
from sepbench.contracts.geometry import Threat
from sepbench.contracts.moves import Moves
from sepbench.contracts.protocols import Aware, Certificate, Certifier
from sepbench.contracts.stage import Evidence, Method, Query
from sepbench.contracts.target import Target

_CHUNK = 4096


def own_certificate(name: str, certifier: Certifier, threat: Threat) -> Method:
    """A defense's `certify` as a stage."""
    aware = certifier if isinstance(certifier, Aware) and not threat.rules.for_proofs.plain else None

    def stage(_: Target, query: Query) -> Evidence:
        asked = replace(threat, eps=query.radii or (0.0,), rules=query.rules)
        if aware is not None:
            certificate: Certificate | None = aware.search_within(query.moves, query.y, asked)[0]
        else:
            certificate = certifier.certify(query.x, query.y, asked)
        if certificate is None:
            raise NotApplicable("the defense has no certificate in this norm")
        if not isinstance(certificate, Certificate) or not 0 <= certificate.alpha < 1:
            raise PluginError("certify must return None or a sepbench.Certificate, with alpha in [0, 1).")
        return Evidence(certificate.radius, certificate.alpha)

    return Method(name, stage, "cheap proof", chunk=_CHUNK, aware=aware is not None)


def certified(lower: Tensor, correct: Tensor, grid: Sequence[float], alpha: float | None) -> Tensor:
    """(levels, n): the points proved safe at each ε. At ε = 0, a right answer is its own proof unless it is sampled."""
    return torch.stack([correct & (lower >= eps) & ((lower > 0) | (alpha == 0)) for eps in grid])


def scored_radius(moves: Moves, radius: Tensor) -> Tensor:
    """The largest ε that a proof of `radius` counts for: it must also cover the rounding of the point."""
    return (radius - moves.slack(radius) * (1 + 1e-6)).where(radius.isfinite(), radius)


class Proofs:
    """The best radius proved for each point of a chunk. Only `correct` points get one."""

    def __init__(self, moves: Moves, correct: Tensor, threat: Threat) -> None:
        self._moves, self._correct, self._threat = moves, correct, threat
        self.radius = moves.x.new_zeros(len(moves), dtype=torch.float64)
        """As it was given."""
        self.lower = self.radius.clone()
        """As it is scored."""
        self.prover = torch.full_like(correct, -1, dtype=torch.int64)
        self.alphas: dict[int, float] = {}
        """By the number of each stage that has answered."""
        self._authors: dict[int, str] = {}

    @property
    def alpha(self) -> float | None:
        """The chance that a point's best radius is false; None without a certificate."""
        return math.fsum(self.alphas.values()) if self.alphas else None

    @property
    def certified(self) -> Tensor:
        return certified(self.lower, self._correct, self._threat.eps, self.alpha)

    def author(self, row: int) -> str:
        return self._authors[int(self.prover[row])]

    def accept(self, author: str, number: int, rows: Tensor, evidence: Evidence) -> None:
        given = torch.as_tensor(evidence.radius).detach().to(self.radius)
        if given.shape != rows.shape or given.isnan().any():
            raise PluginError(f"a proof needs {len(rows)} radii without NaN, but {author} gave {tuple(given.shape)}.")
        if not 0 <= evidence.alpha < 1:
            raise PluginError(f"a proof needs an alpha in [0, 1), but {author} gave {evidence.alpha}.")
        self.alphas[number] = max(float(evidence.alpha), self.alphas.get(number, 0.0))
        self._authors[number] = author
        better = self._correct[rows] & (given > self.radius[rows])
        rows, given = rows[better], given[better]
        self.radius[rows], self.prover[rows] = given, number
        self.lower[rows] = scored_radius(self._moves[rows], given)

    def restore(self, author: str, number: int, rows: Tensor, lower: Tensor, alpha: float) -> None:
        """Take over radii that were proved and scored before."""
        self.alphas[number], self._authors[number] = alpha, author
        self.radius[rows], self.lower[rows], self.prover[rows] = lower, lower, number

    def withdraw(self, rows: Tensor) -> None:
        self.radius[rows], self.lower[rows], self.prover[rows] = 0, 0, -1

    def stop_short_of(self, abstention: Tensor) -> None:
        """A claim does not stand where the defense has been seen not to answer."""
        self.withdraw((abstention <= self.lower).nonzero()[:, 0])
