"""`sepbench.load`: a defense from a saved folder, or from the folder of a run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sepbench.contracts.errors import InputError, ambiguous
from sepbench.contracts.geometry import Threat, parse_norm
from sepbench.keeping.built import Built
from sepbench.keeping.recipes import Recipe
from sepbench.plugins.former import stored_defense
from sepbench.plugins.registry import Registry

if TYPE_CHECKING:
    from sepbench.results.header import Job

_SHOWN = 12


def load(
    folder: str | os.PathLike[str],
    defense: str | None = None,
    *,
    model: Any = None,
    dataset: str | None = None,
    norm: float | str | None = None,
    seed: int | None = None,
    record: str | None = None,
    plugins: Sequence[str | os.PathLike[str]] = (),
    trust: bool = False,
) -> Built:
    """The defense that `Built.save` wrote to `folder`, or one that `sepbench run` scored there.

    Args:
        defense, model, dataset, norm, seed, record: pick a row of a run, by its columns in `results.csv`. For a saved
            folder, `model` is the base model if that was left out.
        plugins: the files that declare a defense or a model of your own.
        trust: run a run's files of code, though you have not run them before.
    """
    from sepbench.keeping.folders import MANIFEST, read

    place, files = Path(folder).expanduser(), [Path(file) for file in plugins]
    wanted = {"defense": defense, "dataset": dataset, "norm": norm and parse_norm(norm), "seed": seed, "record": record}
    wanted = {name: value for name, value in wanted.items() if value is not None}
    if (place / MANIFEST).is_file() and not wanted:
        return Built(*read(place, Registry(files), model))
    if not (place / "records").is_dir():
        found = (
            "a saved defense, which has no rows to pick" if (place / MANIFEST).is_file() else "no saved defense or run"
        )
        raise InputError(f"{place} holds {found}.")
    return _from_run(place, wanted | ({} if model is None else {"model": str(model)}), files, trust=trust)


def _from_run(folder: Path, wanted: dict[str, Any], plugins: list[Path], *, trust: bool) -> Built:
    from sepbench.results.store import Store, current
    from sepbench.scoring.recording import spec_of
    from sepbench.verify.rebuild import Rebuilder

    store = Store(folder)
    records = [record for record in current(store.read_existing().records) if record.header.score]
    record = records[_pick([_columns(each.header.job) for each in records], wanted)]
    job, who, score = record.header.job, record.header.job.identity, record.header.score
    assert score is not None
    registry, task = Rebuilder(store, plugins, "cpu", trust=trust).sources(record)
    recipe = Recipe(
        registry,
        who.dataset,
        task,
        registry.bind("model", spec_of(job.model)),
        stored_defense(
            registry.bind("defense", spec_of(job.defense)), score.chosen, record.header.written_as, registry
        ),
        Threat.of(who.norm, job.eps, oblivious=who.oblivious, rejection=who.rejection),
        who.seed,
        store.load_weights(job.model_key),
        store.load_weights(job.defense_key) if job.defense_key else {},
    )
    built = recipe.contestant()
    if score.repeatable and not who.oblivious:
        clean = record.arrays["clean"][:256]
        if wrong := int((built.judge.labels(task.test.x[: len(clean)]).numpy() != clean).sum()):
            raise InputError(
                f"{job.title}: built again, it answers {wrong} of its first {len(clean)} points otherwise."
            )
    return Built(recipe, built)


def _columns(job: "Job") -> dict[str, Any]:
    who = job.identity
    named = {"defense": who.label, "model": who.model, "dataset": who.dataset, "norm": parse_norm(who.norm)}
    key = (*named.values(), who.seed, job.eps, who.oblivious, who.rejection, who.threat)
    return named | {"seed": who.seed, "record": job.slot, "name": who.defense, "oblivious": who.oblivious, "key": key}


def _pick(rows: list[dict[str, Any]], wanted: dict[str, Any]) -> int:
    """The place of the one defense that has the `wanted` columns. Rows of other adversaries share it."""
    if wanted.get("defense") not in (row["defense"] for row in rows):
        wanted = {"name" if name == "defense" else name: value for name, value in wanted.items()}
    fitting = [place for place, row in enumerate(rows) if wanted.items() <= row.items()]
    # Against an oblivious adversary there is no one draw to keep.
    found = {rows[place]["key"]: place for place in [p for p in fitting if not rows[p]["oblivious"]] or fitting}
    if len(found) == 1:
        return next(iter(found.values()))
    among = [rows[place] for place in found.values()] or rows
    names = [name for name in ("defense", "model", "dataset", "norm", "seed") if len({row[name] for row in among}) > 1]
    if len({tuple(row[name] for name in names) for row in among}) < len(found):
        names = ["record"]
    calls = dict.fromkeys(", ".join(f"{name}={row[name]!r}" for name in names or ["defense"]) for row in among)
    doubt = f"The run has {len(found)} such defenses." if found else "The run has no such defense."
    raise ambiguous(doubt, dict.fromkeys(list(calls)[:_SHOWN], "that is the one"))
