"""The inputs that a model may want. A table's columns are found by name where both sides have names."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from sepbench.adapters.feeds import Feed, TableFeed, Units, layouts
from sepbench.adapters.layers import Select
from sepbench.adapters.original import Original
from sepbench.adapters.probe import Probe
from sepbench.adapters.readings import Reading
from sepbench.contracts.errors import InputError, ambiguous, suggest
from sepbench.contracts.schema import Column, Schema


def feeds(original: Original, probe: Probe, reading: Reading, *, flat: bool) -> Iterator[Feed | TableFeed]:
    """Ways to give `original` the same values in the same order, likeliest first."""
    units, schema, dimension = Units.of(probe, reading), probe.schema, probe.rows.x.shape[1]
    if reading.columns and not schema.table:
        raise InputError("columns: the data is not a table.")
    if reading.scaled and not (original.columns and schema.table) and not reading.columns:
        found = _of_arrays(original, probe, reading, units, None, flat=flat)
        every = [replace(feed, blanks=False) for feed in found]
    else:
        every = []
    if schema.table:
        options = list(_of_table(original, probe, reading, units))
    else:
        kept = len(schema.columns) if schema.columns else None
        options = list(_of_arrays(original, probe, reading, units, kept, flat=flat))
    # Only a model of the features themselves can know the markers of missing cells.
    if schema.columns and schema.columns[-1].features.stop < dimension:
        options = [*every, *options]
    fitting = [feed for feed in options if original.columns or original.width in (None, len(feed.features))]
    if not fitting:
        width = len(options[-1].features)
        raise probe.refusal(f"was fitted on {original.width} features, and the data has {width}.{left_out(schema)}")
    yield from fitting


def left_out(schema: Schema) -> str:
    """A further sentence for a model that lacks columns, if the file has dates or identifiers."""
    names = "+".join(str(name).strip() for name in schema.left_out)
    return f" Dates and identifiers are left out, unless you ask: keep={names}." if names else ""


def missing_columns(original: Original, schema: Schema) -> list[str]:
    """Those that it was fitted on and the table lacks. A pipeline can do without one that it drops anyway."""
    known = _places(original.columns, schema.names) | _features(original.columns, schema)
    return [name for name in original.columns if name not in known] if schema.table else []


def _of_arrays(
    original: Original, probe: Probe, reading: Reading, units: Units, kept: int | None, *, flat: bool
) -> Iterator[Feed]:
    dimension, names = probe.rows.x.shape[1], original.columns or None
    if names and len(names) != (kept or dimension):
        if kept is None and probe.schema.columns:
            return
        raise probe.refusal(f"was fitted on {len(names)} features, and the data has {kept or dimension}.")
    forms = ["frame"] if names else [form for form in original.forms if form != "frame"]
    shapes = [(Select(range(kept)),)] if kept else list(layouts(probe, reading.layout, flat=flat or bool(names)))
    for form in forms:
        for dtype in _dtypes(original, probe.schema):
            yield from (Feed(units, dimension, layout, dtype, form, names) for layout in shapes)  # type: ignore[arg-type]


def _of_table(original: Original, probe: Probe, reading: Reading, units: Units) -> Iterator[Feed | TableFeed]:
    schema, dimension = units.schema, probe.rows.x.shape[1]
    wanted = reading.columns or original.columns
    if reading.columns and original.columns and len(wanted) != len(original.columns):
        raise probe.refusal(f"was fitted on {len(original.columns)} columns, but columns= names {len(wanted)}.")
    names: dict[Hashable, Hashable] = dict(zip(wanted, original.columns or wanted, strict=True))
    table, dummies = _places(wanted, schema.names), _features(wanted, schema)
    if len(table) < len(wanted) == len(dummies):
        columns, places = None, [dummies[name] for name in wanted]
    else:
        _require(table, probe, reading, original)
        columns = tuple(schema.columns[place] for place in table.values()) if wanted else schema.columns
        names = {name: names[name] for name in table} if wanted else {name: name for name in schema.names}
        places = [feature for column in columns for feature in column.features]
    layout = () if places == list(range(dimension)) else (Select(places),)
    text = any(column.kind == "category" for column in columns or ())
    forms = ["frame"] if original.columns else list(original.forms)
    if text and "frame" in forms and "tensor" in forms:
        forms.sort(key=lambda form: form != "frame")
    for form in forms:
        for dtype in _dtypes(original, replace(schema, columns=columns or schema.columns)):
            titles = tuple(names.values()) if form == "frame" else None
            if columns and (not _are_floats(columns) if form == "frame" else text and form == "array"):
                yield TableFeed(units, dimension, columns, titles, dtype)
                if text and titles:
                    yield TableFeed(units, dimension, columns, titles, dtype, categorical=True)
                if titles:
                    continue
            yield Feed(units, dimension, layout, dtype, form, titles)  # type: ignore[arg-type]


def _require(found: dict[str, int], probe: Probe, reading: Reading, original: Original) -> None:
    known = [str(name) for name in probe.schema.names]
    if absent := [name for name in reading.columns or () if name not in found]:
        raise InputError(f"columns: there is no column {absent[0]!r}. {suggest(absent[0], known)}")
    if original.columns and not found:
        doubt = f"{probe.who} was fitted on the columns {list(original.columns[:6])}, and the data has none of them."
        if len(known) != len(original.columns):
            raise InputError(f"{doubt} Name the data's columns in its order with columns=.")
        raise ambiguous(doubt, {str(Reading(columns=tuple(known))): "it takes the data's columns in that order"})


def _are_floats(columns: Sequence[Column]) -> bool:
    """Whether one array holds them as they are."""
    return any(all(column.kind == "number" and column.dtype == each for column in columns) for each in ("f4", "f8"))


def _dtypes(original: Original, schema: Schema) -> list[torch.dtype]:
    """That of the model's weights, and then the user's own. Data that no user wrote is exact in either."""
    if schema.table:
        single = all(column.dtype == np.float32 for column in schema.columns if column.kind == "number")
    else:
        single = schema.dtype == np.float32 and (schema.shape is not None or "tensor" in original.forms)
    own = [torch.float32, torch.float64] if single else [torch.float64, torch.float32]
    return list(dict.fromkeys([original.dtype or own[0], *own]))


def _features(wanted: Sequence[str], schema: Schema) -> dict[str, int]:
    """The places of features that are called as `pandas.get_dummies` calls them, or as sepbench does."""
    dummies = [
        name
        for column in schema.columns
        for name in [f"{column.name}_{value}" for value in column.categories] or [str(column.name)]
    ]
    return _places(wanted, dummies) | _places(wanted, schema.feature_names)


def _places(wanted: Sequence[str], known: Sequence[Hashable]) -> dict[str, int]:
    """Where each wanted name is, if anywhere. LightGBM writes a name's spaces as underscores."""
    places = {re.sub(r"\s", "_", str(name).strip()): place for place, name in enumerate(known)}
    places |= {str(name): place for place, name in enumerate(known)}
    found = ((name, places.get(name, places.get(re.sub(r"\s", "_", name.strip())))) for name in wanted)
    return {name: place for name, place in found if place is not None}
