"""Puts a query to a stage under a threat model that the stage may not know, so that its answer holds for the true one.

A stage that is not `aware` is asked about a plain ball that contains every allowed input, and about any error. What it
proves there holds for the true threat, and its candidates are mended and judged under the true threat like all others.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sepbench.contracts.errors import PluginError
from sepbench.contracts.rules import PLAIN
from sepbench.contracts.stage import Evidence, Method, Query
from sepbench.contracts.target import Target
from sepbench.scoring.candidates import shaped

Reading = Callable[[Evidence], Evidence]
"""Turns a stage's evidence about the query that it was given into evidence about the true one."""


def ask_stage(method: Method, target: Target, query: Query) -> Evidence:
    """The stage's evidence about `query`. Raises whatever the stage raises."""
    if query.rules.plain:
        return _checked(method, method.stage(target, query))
    proof = method.phase != "attack"
    # No answer is both the target and wrong, so there is nothing to find at a point of the target class.
    immune = query.y == (-1 if query.target is None else query.target)
    parts = []
    for rows, given, reading in _translations(method, query, (~immune).nonzero()[:, 0]):
        parts.append((rows, _ask(method, target, given, reading)))
    evidence = _joined(method, query, parts)
    if proof and immune.any() and (evidence.radius is not None or immune.all()):
        radius = query.lower * 0 if evidence.radius is None else evidence.radius
        evidence = replace(evidence, radius=radius.masked_fill(immune, math.inf))
    if proof and method.aware and query.rules.whole != query.rules.integers and evidence.candidates is not None:
        proved = query.lower if evidence.radius is None else query.lower.maximum(evidence.radius)
        if len(rows := (~immune & (proved < query.goals[-1])).nonzero()[:, 0]):
            # Its counterexamples may lie at fractions. It looks again among whole numbers, which proves nothing.
            narrow = replace(query[rows], rules=query.rules.for_witnesses, lower=proved[rows], listener=None)
            again = _ask(method, target, narrow, lambda found: replace(found, radius=None))
            evidence = _joined(method, query, [(torch.arange(len(query), device=rows.device), evidence), (rows, again)])
    return evidence


def _translations(method: Method, query: Query, rows: Tensor) -> Iterator[tuple[Tensor, Query, Reading]]:
    """The `rows` of the query as the stage can take them: in groups that one plain ball serves."""
    if not len(rows):
        return
    if method.aware or not query.rules.unit:
        given = query[rows]
        yield rows, given if method.aware else replace(given, rules=PLAIN, bounds=None), lambda evidence: evidence
        return
    widest = query.moves.widest[rows]
    for scale in widest.unique().tolist():
        part = query[group := rows[widest == scale]]
        loose = replace(
            part,
            rules=PLAIN,
            bounds=None,
            lower=torch.zeros_like(part.lower),
            upper=part.upper * scale,
            radii=tuple(radius * scale for radius in part.radii),
            aims=None if part.aims is None else part.aims * scale,
        )

        def narrowed(evidence: Evidence, scale: float = scale) -> Evidence:
            radius = None if evidence.radius is None else torch.as_tensor(evidence.radius).double() / scale
            return replace(evidence, radius=radius)

        yield group, loose, narrowed


def _ask(method: Method, target: Target, query: Query, reading: Reading) -> Evidence:
    if listener := query.listener:
        query = replace(query, listener=lambda places, evidence, done: listener(places, reading(evidence), done))
    return reading(_checked(method, method.stage(target, query)))


def _checked(method: Method, evidence: object) -> Evidence:
    if not isinstance(evidence, Evidence):
        raise PluginError(f"{method.name!r} returned {type(evidence).__name__}, not a sepbench.Evidence.")
    return evidence


def _joined(method: Method, query: Query, parts: list[tuple[Tensor, Evidence]]) -> Evidence:
    """One evidence from that about some rows each. A row that comes again gets its candidates in further layers."""
    radius, layers, used = None, query.x.new_empty(0, *query.x.shape), torch.zeros_like(query.y)
    for rows, evidence in parts:
        if evidence.radius is not None:
            given = torch.as_tensor(evidence.radius).detach().to(query.lower)
            if given.shape != rows.shape:
                raise PluginError(f"a proof needs {len(rows)} radii, but {method.name!r} gave {tuple(given.shape)}.")
            radius = (torch.zeros_like(query.lower) if radius is None else radius).index_copy(0, rows, given)
        if evidence.candidates is not None:
            found, start = shaped(evidence.candidates, query.x[rows], method.name), int(used[rows].max())
            more = query.x.new_full((max(0, start + len(found) - len(layers)), *query.x.shape), math.nan)
            layers = torch.cat([layers, more.to(torch.promote_types(more.dtype, found.dtype))])
            layers[start : start + len(found), rows], used[rows] = found.to(layers.dtype), start + len(found)
    alpha = max((evidence.alpha for _, evidence in parts), default=0.0)
    flags = tuple(dict.fromkeys(flag for _, evidence in parts for flag in evidence.flags))
    return Evidence(radius, alpha, layers if len(layers) else None, flags)
