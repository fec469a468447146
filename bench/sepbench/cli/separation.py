"""`sepbench separation`."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from sepbench.cli.request import checked_device, with_options
from sepbench.contracts.declarations import in_words
from sepbench.contracts.geometry import Threat, parse_eps
from sepbench.contracts.randomness import generator_for
from sepbench.plugins.building import build_task
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Spec
from sepbench.separation.estimate import Separation, separation_of
from sepbench.separation.graph import conflicts_among, refuse_if_dense
from sepbench.separation.points import Points


def separation_command(
    dataset: str,
    options: Mapping[str, str | None],
    eps: Sequence[float | str],
    norm: str,
    points: int | None,
    plugins: list[Path],
    device: str,
    *,
    as_json: bool,
) -> None:
    threat, device = Threat.of(norm, eps), checked_device(device)
    task = build_task(Registry(plugins).bind("dataset", with_options(Spec.parse(dataset), options)))
    for line in (*task.notes, *(f"warning: {warning}" for warning in task.warnings)):
        print(line, file=sys.stderr)
    rows = everything = task.test if task.rules.own_boxes else task.rows or task.test
    if points is not None and points < len(rows):
        rows = rows[torch.randperm(len(rows), generator=generator_for("subsample"))[:points]]
    rows = rows.to(device)
    threat, among = replace(threat, rules=task.rules.among(task.class_names)), Points.of([rows])
    refuse_if_dense(among, threat, task.box)

    def estimated(value: float) -> Separation:
        """Where columns of whole numbers are not declared, the lower end keeps them whole and the upper does not."""
        rules = threat.rules
        readings = (rules,) if rules.whole == rules.integers else (rules, rules.for_proofs)
        graphs = (conflicts_among(among, replace(threat.at(value), rules=each), task.box) for each in readings)
        found = [separation_of(edges, len(rows), value, relaxed=False) for edges in graphs]
        return replace(found[0], upper=found[-1].upper)

    estimates = [estimated(parse_eps(value)) for value in eps]
    if as_json:
        print(json.dumps([asdict(estimate) for estimate in estimates]))
        return
    table = Table("ε", "n", "Ŝ(2ε) lower", "upper", "closed form", box=box.SIMPLE_HEAD)
    for estimate in estimates:
        known = task.closed_form(threat.norm, estimate.eps) if task.closed_form else None
        shares = ("" if share is None else f"{share:.4%}" for share in (estimate.lower, estimate.upper, known))
        table.add_row(f"{estimate.eps:g}", f"{estimate.n:,}", *shares)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{dataset}: ε in {threat.norm.symbol}, in {task.units}")
    if words := in_words(task):
        console.print(words)
    if len(rows) < len(everything):
        console.print(f"A random {len(rows):,} of its {len(everything):,} points. A subsample's Ŝ is biased low.")
    console.print(table)
