"""A list of instances, and the folder of its results, from which a later command resumes."""

import csv
import hashlib
import io
import math
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from sepbench.host.errors import InputError
from sepbench.host.files import Output
from sepbench.proving.attempt import Instance
from sepbench_verifiers.competition.answers import Answer
from sepbench_verifiers.competition.files import BadInstance, contents, located, onnx_model

TABLE, CACTUS = "results.csv", "cactus.png"
DECIDED = ("unsat", "sat")


@dataclass(frozen=True)
class Row:
    """A line of `results.csv`. `result` and `proof` are files in the folder, and `digest` covers both inputs."""

    onnx: str
    vnnlib: str
    answer: str
    seconds: float
    limit: float
    result: str
    proof: str
    reason: str
    digest: str


def read_list(path: Path, timeout: float | None) -> list[Instance]:
    """Each line is a network, a property and seconds. `timeout` caps those, and stands in where they are missing."""
    instances = []
    reader = csv.reader(io.StringIO(contents(path).decode("utf-8-sig", "replace"), newline=None))
    for line in reader:
        if not any(cells := [cell.strip() for cell in line]):
            continue
        try:
            network, stated, *rest = cells
            limit = min([*map(float, filter(None, rest[:1])), *filter(None, [timeout])])
            if not 0 < limit < math.inf:
                raise ValueError
            instances.append(Instance(located(path.parent / network), located(path.parent / stated), limit))
        except ValueError:
            raise InputError(f"{path.name}, line {reader.line_num}: expected NETWORK,PROPERTY,SECONDS.") from None
        except BadInstance as error:
            raise InputError(f"{path.name}, line {reader.line_num}: {error}") from None
    if not instances:
        raise InputError(f"{path.name} lists no instance.")
    return list(dict.fromkeys(instances))


def read_rows(folder: Path) -> list[Row]:
    lines = (folder / TABLE).read_text("utf-8-sig", "replace") if (folder / TABLE).exists() else ""
    try:
        table: list[dict[str, Any]] = list(csv.DictReader(io.StringIO(lines)))
        for line in table:
            line.update(seconds=float(line["seconds"]), limit=float(line["limit"]))
        return [Row(**line) for line in table]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{folder / TABLE} is not a table that `sepbench prove` wrote.") from None


class Results:
    """An answer is kept while both of its files hold what they did. Other lists' answers in the folder stay there."""

    def __init__(self, folder: Path, instances: list[Instance], *, proofs: bool) -> None:
        self.output, self.proofs = Output(folder, "prove"), proofs
        self._digest = cache(_digest)
        self.output.claim(
            TABLE, CACTUS, *(f"{self._stem(each)}.{end}" for each in instances for end in ("txt", "proof"))
        )
        self.rows = {row.result: row for row in read_rows(folder)}

    def of(self, instance: Instance) -> Row | None:
        """Its stored row, if running it again has nothing to add."""
        row = self.rows.get(f"{self._stem(instance)}.txt")
        if row is None or row.digest != self._key(instance):
            return None
        if not all((self.output.folder / name).is_file() for name in filter(None, (row.result, row.proof))):
            return None
        if row.answer in DECIDED:
            lacks_proof = self.proofs and row.answer == "unsat" and not (row.proof or row.reason)
            return row if row.seconds <= instance.limit and not lacks_proof else None
        return row if row.answer == "timeout" and row.limit >= instance.limit else None

    def enter(self, instance: Instance, answer: Answer | BadInstance, seconds: float) -> Row:
        stem = self._stem(instance)
        if isinstance(answer, BadInstance):
            word, text, proof, reason = "error", "error\n", None, str(answer)
        else:
            word, text, proof, reason = answer.word, answer.text, answer.proof, answer.reason
        self.output.write(result := f"{stem}.txt", text.encode())
        if proof:
            self.output.write(f"{stem}.proof", proof)
        else:
            self.output.discard(f"{stem}.proof")
        names = (str(each.resolve()) for each in (instance.network, instance.property))
        facts = (
            round(seconds, 2),
            instance.limit,
            result,
            f"{stem}.proof" if proof else "",
            reason,
            self._key(instance),
        )
        row = self.rows[result] = Row(next(names), next(names), word, *facts)
        writer = csv.DictWriter(table := io.StringIO(), [each.name for each in fields(Row)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(asdict, self.rows.values()))
        self.output.write(TABLE, table.getvalue().encode())
        return row

    def _key(self, instance: Instance) -> str:
        return self._digest(instance.network, True) + self._digest(instance.property, False)

    def _stem(self, instance: Instance) -> str:
        """Files of one name in two folders are told apart by their contents."""
        names = (Path(each.name.removesuffix(".gz")).stem[:80] for each in (instance.network, instance.property))
        return f"results/{'.'.join(names)}.{hashlib.sha256(self._key(instance).encode()).hexdigest()[:8]}"


def _digest(path: Path, is_network: bool) -> str:
    try:
        data = onnx_model(path).SerializeToString() if is_network else contents(path)
    except BadInstance as error:  # Its attempt will say so, and the other instances still run.
        data = str(error).encode()
    return hashlib.sha256(data).hexdigest()[:16]
