"""The commands and their flags. Each imports what it needs when called, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from sepbench import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Plugins = Annotated[list[Path] | None, Option("--plugin", metavar="FILE.py", help="Load plugins from a file. Repeats.")]
Norm = Annotated[str | None, Option(metavar="1|2|inf", help="The norm in which ε is measured.  [default: 2]")]
Label = Annotated[str | None, Option(metavar="COLUMN", help="A table's labels, if several columns could be.")]
Scale = Annotated[str | None, Option(metavar="none|minmax|standard|pixels", help="Rescale a file's features.")]
Device = Annotated[str, Option(metavar="D", help="cpu, cuda or cuda:N.")]
Jobs = Annotated[int | None, Option(min=1, metavar="N", help="Processes.  [default: one a core, up to 8]")]
Accuracy = Annotated[bool, Option("--accuracy", help="Show clean, robust and certified accuracy in place of risk.")]
OnlyDataset = Annotated[str | None, Option(metavar="SPEC", help="Only on this dataset.")]
OnlyNorm = Annotated[str | None, Option(metavar="1|2|inf", help="Only in this norm.")]
Features = list[str] | None
_ROW = "DEFENSE, MODEL or DEFENSE@MODEL."
Out = Annotated[Path, Option(metavar="DIR", help="Where to write.")]


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"sepbench {__version__}")
        raise typer.Exit


@app.callback()
def _root(_: Annotated[bool, Option("--version", callback=_version, help="Show the version.")] = False) -> None:
    """Adversarial risk, bracketed between witnesses and certificates, above the floor S(2ε).

    A SPEC is name or name:key=value,key=value. `sepbench list` shows the names and their parameters.
    """


@app.command()
def run(
    out: Out,
    suite: Annotated[str | None, Argument(help="A built-in suite or a TOML file.  [default: quick]")] = None,
    dataset: Annotated[list[str] | None, Option(metavar="SPEC", help="A dataset, a data file or image folder.")] = None,
    model: Annotated[list[str] | None, Option(metavar="SPEC", help="A base model.  [default: the task's]")] = None,
    defense: Annotated[list[str] | None, Option(metavar="SPEC", help="A defense. Repeats; adds to a suite's.")] = None,
    attack: Annotated[list[str] | None, Option(metavar="SPEC", help="Repeats, or none.  [default: strong]")] = None,
    norm: Norm = None,
    eps: Annotated[
        list[str] | None, Option(metavar="E", help="As 0.1 or 4/255. Repeats.  [default: the curve]")
    ] = None,
    verifier: Annotated[list[str] | None, Option(metavar="SPEC", help="A verifier, or none.  [default: auto]")] = None,
    rejection: Annotated[
        str | None, Option(metavar="error|allowed", help="allowed scores detectors: a rejected attack has failed.")
    ] = None,
    points: Annotated[int | None, Option(metavar="N", help="Test points, at most.  [default: 500]")] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Seeds for each defense.  [default: 1]")] = None,
    unit: Annotated[Features, Option(metavar="COLUMN:SIZE", help="How far ε = 1 moves a feature: 500 or 5%.")] = None,
    integers: Annotated[Features, Option(metavar="COLUMN", help="A feature that stays whole. Repeats.")] = None,
    reals: Annotated[Features, Option(metavar="COLUMN", help="A feature that may take any value. Repeats.")] = None,
    increase: Annotated[Features, Option(metavar="COLUMN", help="A feature that may only rise. Repeats.")] = None,
    decrease: Annotated[Features, Option(metavar="COLUMN", help="A feature that may only fall. Repeats.")] = None,
    target: Annotated[str | None, Option(metavar="CLASS", help="Only this answer is the attacker's success.")] = None,
    label: Label = None,
    scale: Scale = None,
    plugin: Plugins = None,
    jobs: Jobs = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")] = None,
    device: Device = "cpu",
    time_limit: Annotated[float, Option(metavar="SECONDS", help="For each job and each training.")] = 3600,
    beside: Annotated[Path | None, Option(metavar="DIR", help="Enter your defense or model in its contests.")] = None,
    proofs: Annotated[bool, Option("--proofs", help="Write proofs that `sepbench replay` can check.")] = False,
    min_certified: Annotated[str | None, Option(metavar="SHARE", help="Exit 3 below this certified accuracy.")] = None,
    min_robust: Annotated[str | None, Option(metavar="SHARE", help="Exit 3 below this robust accuracy.")] = None,
    accuracy: Accuracy = False,
) -> None:
    """Score defenses and write a leaderboard. Repeat the command to resume."""
    from sepbench.cli.gate import Gate
    from sepbench.cli.request import Request
    from sepbench.cli.run import run_command

    keys = {"dataset": dataset, "model": model, "defense": defense, "attack": attack, "norm": norm, "eps": eps}
    more = {"points": points, "seeds": seeds, "verifier": verifier, "rejection": rejection}
    threat = {"unit": unit, "integers": integers, "reals": reals, "increase": increase, "decrease": decrease}
    request = Request(
        suite, keys | more | threat | {"target": target}, {"label": label, "scale": scale}, plugin or [], beside
    )
    gate = Gate.of(min_certified, min_robust)
    raise typer.Exit(
        run_command(request, out, device, jobs, scheduler, time_limit, accuracy=accuracy, gate=gate, proofs=proofs)
    )


@app.command()
def separation(
    dataset: Annotated[str, Argument(help="A dataset's SPEC, a data file, or a folder of images.")],
    eps: Annotated[list[str], Option(metavar="E", help="An attack budget, as 0.1 or 4/255. Repeats.")],
    norm: Norm = None,
    as_json: Annotated[bool, Option("--json", help="Print a list of {eps, n, lower, upper}.")] = False,
    points: Annotated[int | None, Option(min=1, metavar="N", help="Use a random subsample of this size.")] = None,
    label: Label = None,
    scale: Scale = None,
    plugin: Plugins = None,
    device: Device = "cpu",
) -> None:
    """Estimate S(2ε), the adversarial risk that no classifier can beat."""
    from sepbench.cli.separation import separation_command
    from sepbench.contracts.geometry import parse_eps

    options = {"label": label, "scale": scale}
    separation_command(
        dataset, options, [*map(parse_eps, eps)], norm or "2", points, plugin or [], device, as_json=as_json
    )


@app.command()
def leaderboard(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs or leaderboards. A later one's rows count.")],
    out: Out = Path("runs/leaderboard"),
    accuracy: Accuracy = False,
    name: Annotated[list[str] | None, Option(metavar="SPEC=NAME", help="Show a spec by this name. Repeats.")] = None,
    only: Annotated[list[str] | None, Option(metavar="SPEC", help="A dataset, model or defense to keep.")] = None,
) -> None:
    """Merge runs and leaderboards into pages, figures, LaTeX and CSV."""
    from sepbench.cli.leaderboard import leaderboard_command

    leaderboard_command(folders, out, name or [], only or [], accuracy=accuracy)


@app.command()
def compare(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run or a leaderboard.")],
    a: Annotated[str, Argument(metavar="A", help=_ROW)],
    b: Annotated[str, Argument(metavar="B", help=_ROW)],
    dataset: OnlyDataset = None,
    norm: OnlyNorm = None,
    eps: Annotated[str | None, Option(metavar="E", help="Only at this ε.")] = None,
    accuracy: Accuracy = False,
) -> None:
    """Test whether two rows differ on their shared test points, and show their results by class."""
    from sepbench.cli.compare import compare_command

    compare_command(folder, a, b, dataset, norm, eps, accuracy=accuracy)


@app.command()
def show(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder.")],
    row: Annotated[str | None, Argument(help=f"{_ROW}  [default: every row]")] = None,
    dataset: OnlyDataset = None,
    norm: OnlyNorm = None,
    eps: Annotated[str | None, Option(metavar="E", help="Examples within this ε.  [default: the largest]")] = None,
    count: Annotated[int, Option(min=1, metavar="N", help="Examples for each row.")] = 6,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where pictures go.  [default: DIR/examples]")] = None,
    plugin: Plugins = None,
) -> None:
    """Draw adversarial examples beside their originals, or list the columns that they change."""
    from sepbench.cli.show import show_command

    show_command(folder, row, dataset, norm, eps, count, out, plugin or [])


@app.command()
def verify(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder.")],
    plugin: Plugins = None,
    trust: Annotated[bool, Option("--trust", help="Run the plugin and model files that the records name.")] = False,
    jobs: Jobs = None,
    device: Device = "cpu",
) -> None:
    """Rebuild each defense, recheck its witnesses and certificates, and recompute the tables."""
    from sepbench.cli.verify import verify_command

    raise typer.Exit(verify_command(folder, plugin or [], device, trust=trust, processes=jobs))


@app.command()
def prove(
    network: Annotated[Path, Argument(metavar="NET.onnx|instances.csv", help="A network, or a list of instances.")],
    stated: Annotated[
        Path | None, Argument(metavar="[PROPERTY.vnnlib]", help="What a counterexample satisfies.")
    ] = None,
    timeout: Annotated[
        float | None, Option(metavar="S", help="For each instance.  [default: the list's, or 300]")
    ] = None,
    out: Annotated[Path | None, Option(metavar="RESULT|DIR", help="The result file, or a list's folder.")] = None,
    proof: Annotated[Path | None, Option(metavar="FILE", help="Write the proof of an unsat.")] = None,
    proofs: Annotated[bool, Option("--proofs", help="Write the proofs of a list.")] = False,
    jobs: Annotated[int, Option(min=1, metavar="N", help="Instances at once. They share the cores.")] = 1,
    memory: Annotated[float, Option(metavar="GB", help="For each instance.")] = 4,
    device: Device = "cpu",
) -> None:
    """Decide a VNN-LIB property of an ONNX network: unsat, sat, timeout or unknown. Repeat a list to resume."""
    from sepbench.cli.prove import prove_command

    files = {"out": out, "proof": proof}
    raise typer.Exit(
        prove_command(
            network, stated, timeout=timeout, proofs=proofs, jobs=jobs, gigabytes=memory, device=device, **files
        )
    )


@app.command()
def replay(paths: Annotated[list[Path], Argument(metavar="DIR | PROOF NET.onnx PROPERTY.vnnlib")]) -> None:
    """Check proofs with the independent checker. Exits 1 if one does not hold."""
    from sepbench.cli.replay import replay_command

    raise typer.Exit(replay_command(paths))


@app.command()
def plant(
    dataset: Annotated[str, Option(metavar="SPEC", help="A dataset, a data file or image folder.")],
    eps: Annotated[str, Option(metavar="E", help="The attack budget, as 0.1 or 4/255.")],
    model: Annotated[str | None, Option(metavar="SPEC", help="A torch model.  [default: the task's]")] = None,
    defense: Annotated[list[str] | None, Option(metavar="SPEC", help="Repeats.  [default: those of --plugin]")] = None,
    attack: Annotated[list[str] | None, Option(metavar="SPEC", help="An attack. Repeats.  [default: strong]")] = None,
    norm: Norm = None,
    rejection: Annotated[str, Option(metavar="error|allowed", help="allowed is for detectors.")] = "error",
    points: Annotated[int, Option(min=1, metavar="N", help="Errors to plant.")] = 40,
    label: Label = None,
    scale: Scale = None,
    plugin: Plugins = None,
    device: Device = "cpu",
) -> None:
    """Plant errors behind a defense, and test whether the attacks find them."""
    from sepbench.cli.plant import plant_command
    from sepbench.contracts.geometry import Threat

    threat = Threat.of(norm or "2", eps, rejection=rejection)  # type: ignore[arg-type]
    options = {"label": label, "scale": scale}
    raise typer.Exit(
        plant_command(dataset, options, model, defense or [], attack or [], threat, points, plugin or [], device)
    )


@app.command()
def claims(
    out: Out,
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Run just this experiment. Repeats.")] = None,
) -> None:
    """Check the paper's claims by experiment."""
    from sepbench.claims.page import write_claims

    for finding in write_claims(out, only or (), on_start=lambda title: typer.echo(f"{title} ...", err=True)):
        typer.echo(f"{'holds        ' if finding.holds else 'does not hold'}  {finding.title}")
    typer.echo(f"Wrote {out / 'README.md'}")


@app.command()
def speed(
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Run just this measurement. Repeats.")] = None,
    device: Device = "cpu",
    networks: Annotated[Path | None, Option(metavar="DIR", help="The files of the published networks.")] = None,
    row: Annotated[list[str] | None, Option(metavar="NAME", help="Of networks or attacks, one row. Repeats.")] = None,
    points: Annotated[str | None, Option(metavar="N|A:B", help="Of those, the first N points, or a range.")] = None,
    beside: Annotated[Path | None, Option(metavar="COMMAND", help="Of networks, another sepbench to time.")] = None,
) -> None:
    """Measure sepbench's speed beside its peers, and how it grows with the job."""
    from sepbench.cli.request import checked_device
    from sepbench.speed.networks import Choice
    from sepbench.speed.report import print_speed

    print_speed(only or (), checked_device(device), Choice(networks, row or (), points, beside))


@app.command("list")
def list_plugins(plugin: Plugins = None) -> None:
    """Show every plugin with its parameters, and the built-in suites."""
    from sepbench.authoring.commands import list_command

    list_command(plugin or [], Console())


@app.command()
def new(kind: Annotated[str, Argument(help="defense, attack, verifier, dataset or model.")], name: str) -> None:
    """Write NAME.py, a working plugin to start from."""
    from sepbench.authoring.scaffold import new_plugin

    path = new_plugin(kind, name, Path())
    typer.echo(f"Wrote {path}. Next: sepbench check {path}")


@app.command()
def check(
    target: Annotated[str, Argument(metavar="NAME-OR-FILE.py")],
    plugin: Plugins = None,
    dataset: Annotated[str | None, Option(metavar="SPEC", help="Check on this data, not on a small task.")] = None,
) -> None:
    """Run the conformance checks on a plugin."""
    from sepbench.authoring.commands import check_command

    raise typer.Exit(check_command(target, plugin or [], Console(), dataset=dataset))
