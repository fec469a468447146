"""Runs the measurements, and prints them as Markdown tables."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from sepbench import __version__
from sepbench.contracts.errors import InputError, NotApplicable, suggest
from sepbench.host import provenance
from sepbench.speed import attacks, networks, peers, scale
from sepbench.speed.accelerator import accelerator
from sepbench.speed.measure import Comparison, Cost

MEASUREMENTS: dict[str, Callable[[], Iterator[Comparison | Cost]]] = {
    "certification": peers.certification,
    "separation": peers.separation,
    "adversary": peers.adversary,
    "warm-cube": peers.warm_cube,
    "lookup": peers.lookup,
    "start-up": scale.start_up,
    "large-separation": scale.large_separation,
    "growth": scale.growth,
}


def print_speed(only: Sequence[str], device: str, choice: networks.Choice | None = None) -> None:
    """On a GPU, the default is to compare it with the CPU. Otherwise it is everything else that needs no files."""
    choice = choice or networks.Choice()
    known = MEASUREMENTS | {"attacks": partial(attacks.attacks, choice)}
    known |= {} if device == "cpu" else {"gpu": partial(accelerator, device)}
    for name in only:
        if name not in (names := [*known, "networks"]):
            raise InputError(f"only: there is no measurement {name!r}. {suggest(name, names)}")
    wanted = "networks" in only or (not only and choice != networks.Choice())
    verified = list(networks.networks(choice, device)) if wanted else []
    if "attacks" in only:
        attacks.chosen(choice)  # Bad input is refused before anything is measured.
    results: list[Comparison | Cost] = []
    skipped = []
    for name in only or (MEASUREMENTS if device == "cpu" else ["gpu"]):
        if name == "networks":
            continue
        print(f"{name} ...", file=sys.stderr, flush=True)
        try:
            results.extend(known[name]())
        except (NotApplicable, InputError) as error:
            skipped.append(f"Skipped {name}: {error}")
    print(f"sepbench {__version__} on {provenance.hardware(device)}; {provenance.libraries()}")
    comparisons = [comparison_row(each) for each in results if isinstance(each, Comparison)]
    _print_table(("work", "against", "ours", "theirs", "ratio", "target", "answers"), comparisons)
    costs = [(c.work, _duration(c.seconds), f"{c.gigabytes:.2f} GB") for c in results if isinstance(c, Cost)]
    _print_table(("command", "time", "peak memory of one process"), costs)
    _print_table(networks.HEADER, verified)
    print("", *skipped, sep="\n")


def comparison_row(each: Comparison) -> tuple[str, ...]:
    met = each.agrees and each.ratio >= (each.target or 0)
    target = "" if each.target is None else f"{each.target:g}×, {'met' if met else 'missed'}"
    answers = each.agreement if each.agrees else f"{each.agreement}: they disagree"
    times = (_duration(each.ours_s), _duration(each.peer_s))
    return (each.work, each.peer, *times, f"{each.ratio:.1f}×", target, answers)


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def _print_table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> None:
    if rows:
        print("", *(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows)), sep="\n")
