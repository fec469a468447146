"""A VNN-LIB property as problems: a union of boxes, each with its own condition.

The `vnnlib` package parses the text. Its assertions say what a counterexample satisfies, and are multiplied out here
into cases: each is a box, and inequalities that must all hold.
"""

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sepbench_verifiers.competition.files import BadInstance, contents, first_line
from sepbench_verifiers.problems.conditions import Conditions, Inequality
from sepbench_verifiers.problems.problems import Problems
from sepbench_verifiers.problems.regions import Regions

MAX_TERMS = 2**22
"""Inequalities in all the cases, and bounds in all the boxes."""

Variable: TypeAlias = tuple[str, int]
Sum: TypeAlias = dict[Variable | None, float]
"""A weight for each variable, and under None a constant."""
Atom: TypeAlias = tuple[Sum, bool]
"""The sum is at most 0, or below 0 if the flag is set."""
Cases: TypeAlias = list[list[Atom]]


@dataclass(frozen=True)
class Property:
    """Box i is from `least[i]` to `most[i]`, both (n, d), and its condition is that of problem i."""

    least: Tensor
    most: Tensor
    conditions: Conditions
    outputs: int

    def to(self, device: str) -> "Property":
        return Property(self.least.to(device), self.most.to(device), self.conditions.to(device), self.outputs)

    @property
    def problems(self) -> Problems:
        return Problems(Regions.boxes(self.least, self.most), self.conditions)

    @property
    def reads_inputs(self) -> bool:
        """Whether an inequality that is no mere bound holds an input. X_i then counts as output `outputs` + i."""
        return bool((self.conditions.index >= self.outputs).any())


def read_property(path: Path) -> Property:
    """Raises `BadInstance`, with the line where there is one."""
    from vnnlib.errors import VnnLibError
    from vnnlib.parser import DeclareConst, VnnLibParser
    from vnnlib.tokenizer import EOF, tokenize

    text, line = contents(path).decode("utf-8-sig", "replace"), 0

    def tokens() -> Iterator[Any]:
        nonlocal line
        for number, each in enumerate(text.split("\n"), 1):
            line = number
            yield from (token for token in tokenize(each + "\n", strict=False) if token != EOF)
        yield EOF
        raise ValueError("a bracket is never closed")

    parser, declared, asserted, start = VnnLibParser(tokens()), set(), [], None
    try:
        with warnings.catch_warnings(action="ignore"):  # Of "-1.0", which every competition file holds.
            parser.advance_token_stream()
            while parser.curr_token != EOF:
                first, command = line, parser.parse_command()
                start = first
                if not isinstance(command, DeclareConst):
                    asserted.append(_cases(command.term))
                elif command.sort == "Real":
                    declared.add(_variable(command.symbol))
                else:
                    raise ValueError(f"{command.symbol} must be Real")
                start = None
    except (VnnLibError, ValueError, ArithmeticError, RecursionError) as error:
        raise BadInstance(f"{path.name}, line {start or line}: {first_line(error)}.") from None
    try:
        return _property(asserted, *(_count(declared, letter) for letter in "XY"))
    except ValueError as error:
        raise BadInstance(f"{path.name}: {error}.") from None


def _variable(name: str) -> Variable:
    if not (found := re.fullmatch(r"([XY])_(0|[1-9]\d*)", name)):
        raise ValueError(f"expected a variable X_i or Y_j, got {name!r}")
    return found[1], int(found[2])


def _count(declared: set[Variable], letter: str) -> int:
    numbers = {number for kind, number in declared if kind == letter}
    if missing := set(range(max(1, len(numbers)))) - numbers:
        raise ValueError(f"{letter}_{min(missing)} is not declared")
    return len(numbers)


def _cases(term: Any, negated: bool = False) -> Cases:
    """The cases in which `term` holds, or fails if `negated`."""
    name, parts = (term.function.value, term.terms) if hasattr(term, "terms") else (term.value, [])
    if name == "not" and len(parts) == 1:
        return _cases(parts[0], not negated)
    if name in ("and", "or", "true", "false"):
        choices, every = [_cases(part, negated) for part in parts], name in ("and", "true")
    elif name == "=>" and len(parts) == 2:
        choices, every = [_cases(parts[0], not negated), _cases(parts[1], negated)], False
    elif name in ("<=", "<", ">=", ">", "=") and len(parts) > 1:
        signs = {"<": [1], ">": [-1], "=": [1, -1]}[name[0]]
        strict, turn = (name in "<>") != negated, -1 if negated else 1
        pairs = product(pairwise(map(_sum, parts)), signs)
        choices, every = [[[(_combined((turn * s, a), (-turn * s, b)), strict)]] for (a, b), s in pairs], True
    else:
        raise ValueError(f"expected a comparison, `and`, `or` or `not`, got {name!r}")
    return _crossed(choices) if every != negated else [case for cases in choices for case in cases]


def _crossed(choices: list[Cases]) -> Cases:
    if math.prod(map(len, choices)) * len(choices) > MAX_TERMS:
        raise ValueError(f"multiplied out, the property has more than {MAX_TERMS:,} inequalities")
    return [[atom for case in cases for atom in case] for cases in product(*choices)]


def _sum(term: Any) -> Sum:
    if not hasattr(term, "terms"):
        return {_variable(term.value): 1.0} if isinstance(term.value, str) else _combined((1, {None: term.value}))
    name, parts = term.function.value, [_sum(part) for part in term.terms]
    varying = [part for part in parts if part.keys() - {None}]
    numbers = [part.get(None, 0.0) for part in parts if not part.keys() - {None}]
    if name == "+":
        return _combined(*((1, part) for part in parts))
    if name == "-" and parts:
        return _combined((1 if parts[1:] else -1, parts[0]), *((-1, part) for part in parts[1:]))
    if name == "*" and len(varying) < 2:
        return _combined((math.prod(numbers), varying[0] if varying else {None: 1.0}))
    if name == "/" and len(parts) == 2 and varying in ([], parts[:1]):
        return _combined((1, {key: weight / numbers[-1] for key, weight in parts[0].items()}))
    raise ValueError(f"only linear terms are supported, and this {name!r} is not one")


def _combined(*parts: tuple[float, Sum]) -> Sum:
    total: Sum = {}
    for factor, part in parts:
        for key, weight in part.items():
            total[key] = total.get(key, 0.0) + factor * weight
    if not all(map(math.isfinite, total.values())):
        raise ValueError("a number is not finite")
    return {key: weight for key, weight in total.items() if weight}


def _property(asserted: list[Cases], inputs: int, outputs: int) -> Property:
    def narrowed(box: list[list[float]], atoms: list[Atom]) -> list[Inequality]:
        """Narrows `box` by the atoms that bound one input, and returns the others."""
        rows = []
        for terms, strict in atoms:
            limit, weights = -terms.get(None, 0.0), {key: weight for key, weight in terms.items() if key}
            if len(weights) == 1 and (key := next(iter(weights)))[0] == "X":
                upper, end = weights[key] > 0, limit / weights[key]
                end = math.nextafter(end, -weights[key] * math.inf) if strict else end
                box[upper][key[1]] = (min if upper else max)(box[upper][key[1]], end)
            else:
                places = {number + outputs * (kind == "X"): weight for (kind, number), weight in weights.items()}
                rows.append(Inequality(places, limit, strict))
        return rows

    common = [[-math.inf] * inputs, [math.inf] * inputs]
    always = narrowed(common, [atom for cases in asserted if len(cases) == 1 for atom in cases[0]])
    boxes: dict[tuple[tuple[float, ...], ...], list[list[Inequality]]] = {}
    for atoms in _crossed([cases for cases in asserted if len(cases) != 1]):
        box = [list(ends) for ends in common]
        rows = always + narrowed(box, atoms)
        if all(low <= high for low, high in zip(*box, strict=True)):
            boxes.setdefault(tuple(map(tuple, box)), []).append(rows)
        if len(boxes) * inputs > MAX_TERMS:
            raise ValueError(f"its boxes have more than {MAX_TERMS:,} sides")
    ends = torch.tensor(list(boxes), dtype=torch.float64).view(-1, 2, inputs)
    if len(unbounded := (ends.abs() > torch.finfo(torch.float32).max).nonzero()):
        raise ValueError(f"X_{int(unbounded[0, 2])} has no {('lower', 'upper')[int(unbounded[0, 1])]} bound")
    return Property(ends[:, 0], ends[:, 1], Conditions.of(list(boxes.values())), outputs)
