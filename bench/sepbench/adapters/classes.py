"""Which of the data's classes each of a model's classes is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sepbench.adapters.probe import Probe
from sepbench.adapters.readings import Reading, as_names
from sepbench.contracts.errors import InputError, ambiguous, suggest

REMEDY = "Relabel the data, or name the model's classes in its own order with classes=."


@dataclass(frozen=True)
class Classes:
    """The model's class i has the label `labels[i]`, a place in `names`: the data's classes, and then the others."""

    labels: tuple[int, ...]
    names: tuple[str, ...]
    by_name: bool = False
    """Whether the model's own names settled it, and not their places."""

    @classmethod
    def of(cls, own: Sequence[str], data: Sequence[str], places: Sequence[int | None], *, by_name: bool) -> "Classes":
        """The data's class j is the model's class `places[j]`, if it has it."""
        labels = {place: label for label, place in enumerate(places) if place is not None}
        others = [place for place in range(len(own)) if place not in labels]
        labels |= {place: label for label, place in enumerate(others, len(data))}
        names = (*data, *(own[place] for place in others))
        return cls(tuple(labels[place] for place in range(len(own))), names, by_name)

    @property
    def order(self) -> tuple[str, ...]:
        """As `classes=` would say it."""
        return tuple(self.names[label] for label in self.labels)

    def numbered(self) -> "Classes":
        """If the classes are called 0, 1, 2 and so on, with each one's label its name."""
        numbers = as_names(range(len(self.names)))
        return Classes(tuple(map(int, self.order)), numbers) if set(self.names) == set(numbers) else self


def is_integer(name: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+", name))


def match_columns(width: int, own: Sequence[str] | None, probe: Probe) -> Classes:
    """For `width` columns of scores, named `own` if at all. Each of the data's classes must have a column.

    Names come first. Then a class called 7 has column 7. Failing that, as many columns as classes are in their order.
    """
    data = probe.class_names
    found = _by_name(own, probe) if own else [None] * len(data)
    names = own or as_names(range(width))
    if None not in found:
        return Classes.of(names, data, found, by_name=True)
    numbers = [int(name) for name in data if is_integer(name) and 0 <= int(name) < width]
    if len(set(numbers)) == len(data) and not any(map(is_integer, own or ())):
        return Classes.of(names, data, numbers, by_name=False)
    if width == len(data) and all(place in (None, label) for label, place in enumerate(found)):
        if own and not all(map(is_integer, own)):
            doubt = f"{probe.who} has the classes {_few(own)}, and the data has {_few(data)}."
            raise ambiguous(doubt, {str(Reading(classes=data)): "its classes are the data's in that order"})
        return Classes.of(names, data, range(width), by_name=False)
    if own:
        absent = data[found.index(None)]
        hint = suggest(absent, [word for name in own for word in name.split(", ")])
        raise probe.refusal(f"has no class {absent!r}. {hint[:200]} A class may also be named by its number.")
    if width < len(data) or all(map(is_integer, data)):
        raise probe.refusal(f"scores only {width} classes, and the data has {len(data)}: {_few(data)}.")
    raise probe.refusal(
        f"scores {width} classes, and nothing says which of them are {_few(data)}. Name each class of the data "
        "by its column's number, or name the model's classes in order with classes=."
    )


def match_labels(own: Sequence[str], probe: Probe) -> Classes:
    """For a model that answers with the labels `own`. Those and the data's must be alike, or one within the other.

    Where the data's are text, 0, 1, 2... stand for them in order, as a label encoder numbers them.
    """
    data = probe.class_names
    found = _by_name(own, probe)
    if None not in found or len(set(found) - {None}) == len(own):
        return Classes.of(own, data, found, by_name=True)
    encoded = tuple(own) == as_names(range(len(data))) and not any(map(is_integer, data))
    flags = {tuple(own), data} == {("False", "True"), ("0", "1")}
    if encoded or flags:
        return Classes.of(own, data, range(len(own)), by_name=flags)
    raise miscoded(own, probe)


def miscoded(own: Sequence[str], probe: Probe) -> InputError:
    return probe.refusal(f"answers with the labels {_few(own)}, but the data's are {_few(probe.class_names)}. {REMEDY}")


def _by_name(own: Sequence[str], probe: Probe) -> list[int | None]:
    """For each of the data's classes, its place in `own`. "tabby_cat" finds "tabby, tabby cat"."""
    loose: dict[str, set[int]] = {}
    for place, name in enumerate(own):
        for word in (name, *name.split(",")):
            loose.setdefault(_plain(word), set()).add(place)
    found: list[int | None] = []
    for name in probe.class_names:
        places = [place for place, each in enumerate(own) if each == name] or sorted(loose.get(_plain(name), ()))
        if len(places) > 1:
            raise probe.refusal(f"has several classes called {name!r}: {places}. Name the class by its number.")
        if places and places[0] in found:
            twin = probe.class_names[found.index(places[0])]
            raise probe.refusal(f"has one class, {own[places[0]]!r}, for both {twin!r} and {name!r}.")
        found.append(places[0] if places else None)
    return found


def _plain(name: str) -> str:
    return " ".join(re.sub(r"_|(?<=[^\W\d])-", " ", name).casefold().split())


def _few(names: Sequence[str]) -> str:
    return "[" + ", ".join([*map(repr, names[:8]), *["..."] * (len(names) > 8)]) + "]"
