"""Reads a VNN-LIB property in exact arithmetic, and multiplies it out into boxes, each with its clauses."""

import math
import re
from collections import Counter
from fractions import Fraction
from itertools import pairwise, product
from typing import Any

import numpy as np

from sepbench_checker.files import Unreadable
from sepbench_checker.network import Problem
from sepbench_checker.regions import Region
from sepbench_checker.rounding import MAX_TERMS

Sum = dict[str, Fraction]
"""A weight for each variable, and under "" a constant."""
Cases = list[list[tuple[Sum, bool]]]
"""In one of the cases, every sum is at most 0, or below 0 if its flag is set."""


def problems(data: bytes) -> tuple[list[Problem], int, int, bool]:
    """The problems, the numbers of inputs and outputs, and whether the clauses hold the inputs after the outputs."""
    try:
        stack: list[list[Any]] = [[]]
        for token in re.findall(r"[()]|[^\s()]+", re.sub(r";[^\n\r]*", "", data.decode("utf-8-sig", "replace"))):
            if token == "(":
                stack.append([])
            else:
                done = stack.pop() if token == ")" else token
                stack[-1].append(done)
        (commands,) = stack
        declared = Counter(name[0] for name in {each[1] for each in commands if each[::2] == ["declare-const", "Real"]})
        asserted = [
            _cases(term)
            for word, term in (each for each in commands if each[0] != "declare-const")
            if {"assert": True}[word]
        ]
        return _problems(asserted, declared["X"], declared["Y"])
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Unreadable(f"the property cannot be read as VNN-LIB ({type(error).__name__}: {error})") from None


def _cases(term: Any, negated: bool = False) -> Cases:
    word, *parts = [term] if isinstance(term, str) else term
    if word == "not":
        (inner,) = parts
        return _cases(inner, not negated)
    if word == "=>":
        premise, conclusion = parts
        return _cases(["or", ["not", premise], conclusion], negated)
    if word in ("and", "or", "true", "false"):
        choices, every = [_cases(part, negated) for part in parts], word in ("and", "true")
    else:
        signs, strict, every = {"<": [1], "<=": [1], ">": [-1], ">=": [-1], "=": [1, -1]}[word], "=" not in word, True
        signs = [-sign if negated else sign for sign in signs]
        choices = [
            [[(_sum(["*", sign, ["-", a, b]]), strict != negated)]] for a, b in pairwise(parts) for sign in signs
        ]
    return _crossed(choices) if every != negated else [case for cases in choices for case in cases]


def _crossed(choices: list[Cases]) -> Cases:
    if math.prod(map(len, choices)) * len(choices) > 4 * MAX_TERMS:
        raise ValueError("it has too many cases")
    return [[atom for case in cases for atom in case] for cases in product(*choices)]


def _sum(term: Any) -> Sum:
    if not isinstance(term, list):
        if re.fullmatch(r"-?[\d.]+([eE][-+]?\d{1,3})?", str(term)):
            return {"": Fraction(term)}
        return {term.removeprefix("-"): Fraction(-1 if term[0] == "-" else 1)}
    word, (first, *others) = term[0], map(_sum, term[1:])
    if word not in ("+", "-", "*") and not (word == "/" and others):
        raise ValueError(f"{word} is not linear")
    for other in others or ([{"": Fraction(-1)}] if word == "-" else []):
        if word in ("+", "-") and others:
            first = first | {
                key: first.get(key, 0) + (weight if word == "+" else -weight) for key, weight in other.items()
            }
            continue
        first, other = (other, first) if word == "*" and other.keys() - {""} else (first, other)
        if other.keys() - {""}:
            raise ValueError(f"{word} is not linear")
        factor = other.get("", Fraction(0)) ** (-1 if word == "/" else 1)
        first = {key: weight * factor for key, weight in first.items()}
    return {key: weight for key, weight in first.items() if weight}


def _problems(asserted: list[Cases], inputs: int, outputs: int) -> tuple[list[Problem], int, int, bool]:
    places = {f"Y_{at}": at for at in range(outputs)} | {f"X_{at}": outputs + at for at in range(inputs)}

    def narrowed(box: list[list[Any]], atoms: list[tuple[Sum, bool]]) -> list[Sum]:
        """Narrows `box` by the atoms that bound one input, and returns the others. A strict end is a hair inside."""
        rows = []
        for terms, strict in atoms:
            if len(names := [*terms.keys() - {""}]) == 1 and (at := places[names[0]] - outputs) >= 0:
                upper = terms[names[0]] > 0
                end = (-terms.get("", 0) / terms[names[0]], -strict if upper else +strict)
                box[upper][at] = (min if upper else max)(box[upper][at], end)
            else:
                rows.append(terms)
        return rows

    common: list[list[Any]] = [[(-math.inf, 0)] * inputs, [(math.inf, 0)] * inputs]
    always = narrowed(common, [atom for cases in asserted if len(cases) == 1 for atom in cases[0]])
    boxes: dict[Any, list[list[Sum]]] = {}
    for atoms in _crossed([cases for cases in asserted if len(cases) != 1]):
        rows = always + narrowed(box := [list(ends) for ends in common], atoms)
        if all(low <= high for low, high in zip(*box, strict=True)):
            boxes.setdefault(
                tuple(_outward(end, way) for ends, way in zip(box, (-1, 1), strict=True) for end, _ in ends), []
            ).append(rows or [{}])
    echo = any(key[:1] == "X" for clauses in boxes.values() for rows in clauses for row in rows for key in row)
    found = []
    for ends, clauses in boxes.items():
        table = np.zeros((len(clauses), max(map(len, clauses)), outputs + inputs * echo + 1))
        for clause, row in np.ndindex(table.shape[:2]):
            for key, weight in clauses[clause][min(row, len(clauses[clause]) - 1)].items():
                if not 1e-100 < abs(weight) < 1e100:
                    raise ValueError("a number is too large or too small")
                table[clause, row, places[key] if key else -1] = weight if key else -weight
        found.append(Problem(Region.box(*np.reshape(ends, (2, -1, 1))), table))
    return found, inputs, outputs + inputs * echo, echo


def _outward(end: Fraction, way: int) -> float:
    nearest = float(end)
    return math.nextafter(nearest, way * math.inf) if way * (end - Fraction(nearest)) > 0 else nearest
