"""`sepbench separation`."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from sepbench.cli.request import checked_device, with_options
from sepbench.contracts.geometry import Threat, norm_name, parse_eps
from sepbench.contracts.randomness import generator_for
from sepbench.plugins.building import build_task
from sepbench.plugins.registry import Registry
from sepbench.plugins.specs import Spec
from sepbench.separation.estimate import estimate_separation
from sepbench.separation.graph import refuse_if_dense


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
    rows = everything = task.rows or task.test
    if points is not None and points < len(rows):
        rows = rows[torch.randperm(len(rows), generator=generator_for("subsample"))[:points]]
    rows = rows.to(device)
    refuse_if_dense(rows.x, rows.y, threat.reach, threat.norm, box=task.box)
    estimates = [estimate_separation(rows.x, rows.y, parse_eps(value), threat.norm, box=task.box) for value in eps]
    if as_json:
        print(json.dumps([asdict(estimate) for estimate in estimates]))
        return
    table = Table("ε", "n", "Ŝ(2ε) lower", "upper", "closed form", box=box.SIMPLE_HEAD)
    for estimate in estimates:
        known = task.closed_form(threat.norm, estimate.eps) if task.closed_form else None
        shares = ("" if share is None else f"{share:.4%}" for share in (estimate.lower, estimate.upper, known))
        table.add_row(f"{estimate.eps:g}", f"{estimate.n:,}", *shares)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{dataset}: ε in ℓ{norm_name(threat.norm).replace('inf', '∞')}, in {task.units}")
    if len(rows) < len(everything):
        console.print(f"A random {len(rows):,} of its {len(everything):,} points. A subsample's Ŝ is biased low.")
    console.print(table)
