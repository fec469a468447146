"""`sepbench prove`. This process loads no torch, so that it can keep the time."""

import math
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.table import Table

from sepbench.host import provenance
from sepbench.host.errors import InputError
from sepbench.host.files import Output
from sepbench.host.plain import plain
from sepbench.proving.attempt import Instance, Means, alone, in_turn
from sepbench.proving.lists import CACTUS, DECIDED, TABLE, Results, Row, read_list
from sepbench_verifiers.competition.files import BadInstance, located

DEFAULT_TIMEOUT = 300.0
WORDS = ("unsat", "sat", "timeout", "unknown", "error")


def prove_command(
    first: Path,
    stated: Path | None,
    *,
    timeout: float | None,
    out: Path | None,
    proof: Path | None,
    proofs: bool,
    jobs: int,
    gigabytes: float,
    device: str,
) -> int:
    if not all(map(find_spec, ("onnx", "onnxruntime", "vnnlib"))):
        raise InputError("prove needs the ONNX readers. Install them: pip install 'sepbench[onnx]'")
    for name, value in (("timeout", timeout), ("memory", gigabytes)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name}: must be a positive number, got {value:g}.")
    if device != "cpu":
        from sepbench.cli.request import checked_device

        device = checked_device(device)
    means = Means(max(1, provenance.cores() // jobs), gigabytes, device, proofs or proof is not None)
    try:
        if stated is not None:
            if proofs:
                raise InputError("proofs: this is for a list. For one instance, give --proof FILE.")
            return _one(Instance(located(first), located(stated), timeout or DEFAULT_TIMEOUT), means, out, proof)
        if not first.name.removesuffix(".gz").endswith((".csv", ".txt")):
            raise InputError("give a network and a property, or a list of instances (.csv).")
        if out is None or proof is not None:
            raise InputError("a list of instances needs --out DIR, and takes --proofs in place of --proof FILE.")
        return _many(read_list(located(first), timeout), means, out, jobs)
    except BadInstance as error:
        raise InputError(plain(str(error))) from None


def _one(instance: Instance, means: Means, out: Path | None, proof: Path | None) -> int:
    if out is not None and out == proof:
        raise InputError("out and proof: give two files.")
    outputs = {path: Output(path.parent, "prove", _is_empty) for path in (out, proof) if path}
    for path, output in outputs.items():
        output.claim(path.name)
    # Whatever happens next, an earlier instance's files must not pass for this one's.
    for path, output in outputs.items():
        output.discard(path.name)
    if isinstance(answer := alone(instance, means), BadInstance):
        raise answer
    if out:
        outputs[out].write(out.name, answer.text.encode())
    if proof and answer.proof:
        outputs[proof].write(proof.name, answer.proof)
    print(f"{answer.word}\n" if out else answer.text, end="")
    if answer.reason:
        print(plain(answer.reason), file=sys.stderr)
    return 0


def _is_empty(path: Path) -> bool:
    return not path.stat().st_size


def _many(instances: list[Instance], means: Means, out: Path, jobs: int) -> int:
    from sepbench.proving.cactus import cactus

    results = Results(out, instances, proofs=means.proofs)
    rows = {each: row for each in instances if (row := results.of(each))}
    if rows:
        print(f"Keeping {len(rows)} of {len(instances)} answers from {out}.", file=sys.stderr)
    for instance, answer, seconds in in_turn([each for each in instances if each not in rows], means, jobs):
        row = rows[instance] = results.enter(instance, answer, seconds)
        place = f"[{len(rows)}/{len(instances)}] {row.answer:7} {seconds:6.1f} s"
        print(place, plain(f"{instance.network.name} {instance.property.name} {row.reason}"), file=sys.stderr)
    results.output.write(CACTUS, cactus(list(rows.values())))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(_table([rows[each] for each in instances]))
    print(f"Wrote {out / TABLE} and {out / CACTUS}")
    return 2 * any(row.answer == "error" for row in rows.values())


def _table(rows: list[Row]) -> Table:
    """A line for each network, unless there are many, and the total."""
    words = [word for word in WORDS if word != "error" or any(row.answer == word for row in rows)]
    table = Table("network", box=None, pad_edge=False)
    for title in ("instances", *words, "decided", "seconds"):
        table.add_column(title, justify="right")
    networks = dict.fromkeys(row.onnx for row in rows)
    groups = [(name, [row for row in rows if row.onnx == name]) for name in networks if 1 < len(networks) <= 20]
    for name, group in [*groups, ("all", rows)]:
        counts, seconds = Counter(row.answer for row in group), sum(row.seconds for row in group)
        numbers = (len(group), *(counts[word] for word in words), sum(counts[word] for word in DECIDED))
        table.add_row(plain(Path(name).name), *map(str, numbers), f"{seconds:.1f}")
    return table
