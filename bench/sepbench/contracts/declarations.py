"""Reads a threat model as users declare it, by the names of their columns and in their units, and says it in words."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from sepbench.contracts.errors import InputError
from sepbench.contracts.features import Features
from sepbench.contracts.geometry import EPS_BY_FEATURE, parse_eps
from sepbench.contracts.rules import PLAIN, Rules
from sepbench.contracts.task import Task, digest_of

LISTS = ("integers", "reals", "increase", "decrease")
WORDS = ("unit", *LISTS, "target")
"""The arguments of `declare` that a dataset's spec, a suite and `sepbench run` take too."""


def declare(
    task: Task,
    *,
    unit: Any = None,
    integers: Any = (),
    reals: Any = (),
    increase: Any = (),
    decrease: Any = (),
    target: object = None,
    box: Any = None,
) -> Task:
    """`task` under a richer threat model. Features go by their columns' names, or by their places in a flat input.

    Args:
        unit: how far ε = 1 moves a feature, in the user's units or as a share of the point's value such as "5%": one
            for all, a mapping for some, or an array with the shape of one input.
        integers, reals: features that stay whole, and features that may take any value.
        increase, decrease: features that move one way only.
        target: the label of the only class that counts as the attacker's success.
        box: (low, high) in the user's units, with a row for each test point.
    """
    features = Features(task)
    given = dict(zip(LISTS, (integers, reals, increase, decrease), strict=True))
    lists: dict[str, Any] = {who: features.places(who, names) for who, names in given.items()}
    for one, other, remedy in (("integers", "reals", ""), ("increase", "decrease", " To hold it still, use fixed.")):
        if both := sorted({*lists[one]} & {*lists[other]}):
            raise InputError(f"{features.listed(both)}: named in both {one} and {other}.{remedy}")
    features.require_whole(lists["integers"])
    if np.asarray(target).ndim:
        raise InputError("target: give one class, for all points.")
    rules = Rules(
        *features.units(unit),
        **lists,
        target_name=None if target is None else str(getattr(target, "item", lambda: target)()),
        own_boxes=box is not None,
    )
    if rules == PLAIN:
        return task
    if task.declared != PLAIN:
        raise InputError("the threat model is declared twice: give it in the dataset's spec or as arguments.")
    test = task.test if box is None else replace(task.test, bounds=features.bounds(box))
    return replace(task, declared=rules, test=test, closed_form=None)


def split_box(box: Any, x: Any) -> tuple[Any, Any]:
    """A caller's `box` as (that of all points, that of each point). One of the two is None."""
    pair = isinstance(box, tuple | list) and len(box) == 2
    each = pair and len(x) > (np.ndim(x) == 1) and any(np.ndim(end) == np.ndim(x) for end in box)
    shared = each and len(x) > 1 and all(np.shape(end)[:1] == (1,) for end in box if np.ndim(end) == np.ndim(x))
    return (None, box) if each and not shared else (box, None)


def refuse_eps_by_feature(eps: Any, task: Task) -> None:
    """Refuse as many ε as an input has features or channels, unless they are a rising list or evenly spaced."""
    shape = task.schema.shape or task.shape or ()
    channels = [min(shape[0], shape[-1])] if len(shape) == 3 else []
    values = [parse_eps(each) for each in np.ravel(np.array(getattr(eps, "tolist", lambda: eps)(), dtype=object))]
    if len(values) < 2 or len(values) not in (task.dimension, len(task.schema.columns), *channels):
        return
    steps, ratios = np.diff(values), np.diff(np.log(np.maximum(values, 1e-300)))
    even = len(values) > 2 and any(np.allclose(each, each[0], atol=0) for each in (steps, ratios))
    if not ((steps > 0).all() and (even or isinstance(eps, list | tuple))):
        raise InputError(EPS_BY_FEATURE)


def in_words(task: Task) -> str:
    """Sentences on all that the threat model adds to the ball. Two threats on one dataset never have the same."""
    rules, said, users = task.rules, [], bool(task.schema.columns) or task.schema.shape is not None
    if rules == PLAIN and not (users and task.box):
        return ""
    features = Features(task)

    def say(places: Iterable[int], one: str, many: str) -> None:
        if places := list(places):
            said.append(f"{features.listed(places)} {one if len(places) == 1 else many}")

    if rules.unit:
        said.append(f"ε = 1 moves {features.steps(rules)}")
    say(rules.increase, "may only increase", "may only increase")
    say(rules.decrease, "may only decrease", "may only decrease")
    say(rules.integers, "stays a whole number", "stay whole numbers")
    say(rules.reals, "may take any value", "may take any value")
    both = "whole in adversarial examples, while certificates cover fractions too (declare integers or reals)"
    say(sorted({*rules.whole} - {*rules.integers}), f"is {both}", f"are {both}")
    if task.box is not None and users:
        low, high = task.box.ends(task.test.x)
        if low.ndim == 0:
            said.append(f"values stay in [{float(low):g}, {float(high):g}]")
        else:
            finite = (low.isfinite() | high.isfinite()).tolist()
            bounded = [place for place in features.movable if finite[place]]
            mark = digest_of(low, high)[:6]
            say(bounded, f"stays in its range ({mark})", f"stay in their ranges ({mark})")
        say(sorted({*features.numbers} & {*task.box.fixed}), "is fixed", "are fixed")
    if task.test.bounds is not None:
        said.append(f"each point stays in a box of its own ({digest_of(task.test.bounds)[:6]})")
    if rules.target_name is not None:
        said.append(f"only the answer {rules.target_name} counts as the attacker's success")
    return f"Threat model: {'; '.join(said)}." if said else ""
