"""Runs the experiments, and writes their page, plots and measurements."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from sepbench import __version__
from sepbench.claims import bounds, cost, cut, dimension, floor, kernel, oblivious
from sepbench.claims.evidence import CONFIDENCE
from sepbench.claims.experiment import Finding
from sepbench.claims.plot import plot
from sepbench.contracts.errors import InputError, suggest
from sepbench.host.files import Output
from sepbench.host.provenance import hardware, libraries
from sepbench.reports.folders.signatures import linked_from
from sepbench.reports.text import markdown

EXPERIMENTS = {
    module.EXPERIMENT.name: module.EXPERIMENT for module in (kernel, floor, cut, bounds, dimension, oblivious, cost)
}
HEADING = "# The paper's claims, checked by experiment"
_VERDICTS = {True: "holds", False: "**does not hold**", None: "observed"}


def write_claims(
    out: Path, only: Sequence[str] = (), on_start: Callable[[str], None] = lambda title: None, *, effort: float = 1.0
) -> list[Finding]:
    """Run the experiments named in `only`, or all, into `out`. `effort` scales every sample size."""
    for name in only:
        if name not in EXPERIMENTS:
            raise InputError(f"only: unknown experiment {name!r}. {suggest(name, EXPERIMENTS)}")
    chosen = {name: experiment for name, experiment in EXPERIMENTS.items() if name in only or not only}
    output = Output(out, "claims", linked_from(out, HEADING))
    output.claim("README.md", *(f"{name}.{kind}" for name in chosen for kind in ("csv", "png")))
    findings = []
    for name, experiment in chosen.items():
        on_start(experiment.title)
        rows = experiment.measure(effort)
        findings.append(Finding(experiment, rows, experiment.judge(rows)))
        output.write(f"{name}.csv", _csv(findings[-1]))
        output.write(f"{name}.png", plot(findings[-1]))
    command = " ".join(["sepbench claims --out DIR", *(f"--only {name}" for name in only)])
    output.write("README.md", render(findings, command))
    return findings


def render(findings: Sequence[Finding], command: str) -> bytes:
    """The page, which links to each experiment's plot and CSV file beside it."""
    summary = ((f"[{markdown.text(each.title)}](#{each.experiment.name})", _VERDICTS[each.holds]) for each in findings)
    return markdown.document(
        HEADING,
        "From Głuch and Urbanke, *Constructing a provably adversarially-robust classifier from a high accuracy one* "
        "(AISTATS 2020). f is the base model and R(f) its risk, ε the attack's budget, Δ the cells' diameter, and S(t) "
        "the least mass that must go for the classes to be t apart.",
        markdown.table(("claim", "verdict"), summary),
        f"Every verdict is computed from the measurements. Rates carry {CONFIDENCE:.1%} intervals, shown as bars and "
        "in brackets. A bound or a formula fails when an interval lies wholly on its wrong side; a claimed rise or "
        "breakdown holds only when the intervals show it. So “holds” means that these experiments could have refuted "
        "a claim and did not; it is no proof. Solid lines are theory, and x is a plot's horizontal axis.",
        *map(_section, findings),
        "## How this page was made",
        f"{markdown.code(command)}, with sepbench {__version__}, on {markdown.text(hardware())}. "
        f"{markdown.text(libraries())}.",
    )


def _section(finding: Finding) -> str:
    experiment, name = finding.experiment, finding.experiment.name
    checks = (
        (markdown.text(check.statement), _VERDICTS[check.holds], markdown.text(check.evidence))
        for check in finding.checks
    )
    return markdown.join(
        f"## {name.capitalize()}",
        f"**{markdown.text(finding.title)}.** {experiment.claim}",
        f"![{markdown.text('; '.join(panel.title for panel in experiment.panels))}]({name}.png)",
        f"{experiment.method} [Measurements]({name}.csv).",
        markdown.table(("check", "verdict", "evidence"), checks),
    )


def _csv(finding: Finding) -> bytes:
    panels = {panel.title: panel for panel in finding.experiment.panels}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(("panel", "series", "variable", "x", "quantity", "measured", "low", "high", "theory"))
    for row in finding.measurements:
        panel, estimate = panels[row.panel], row.estimate
        theory = "" if math.isnan(row.theory) else row.theory
        writer.writerow(
            (row.panel, row.series, panel.x, row.x, panel.y, estimate.value, estimate.low, estimate.high, theory)
        )
    return text.getvalue().encode()
