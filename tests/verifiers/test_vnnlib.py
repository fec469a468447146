"""A property means what its formula says, as evaluated directly."""

import gzip
import operator

import numpy as np
import pytest
import torch

from sepbench_verifiers.competition.files import BadInstance
from sepbench_verifiers.competition.vnnlib import read_property
from support.instances import stated

COMPARISONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt, "=": operator.eq}


def formula(rng, depth):
    """Random text, and its truth at each row of (X_0, X_1, Y_0, Y_1)."""
    if depth:
        word = rng.choice(["and", "or", "or", "not", "=>"])
        texts, truths = zip(*(formula(rng, depth - 1) for _ in range(1 if word == "not" else 2)), strict=True)
        how = {"and": lambda a, b: a & b, "or": lambda a, b: a | b, "not": lambda a: ~a, "=>": lambda a, b: ~a | b}
        return f"({word} {' '.join(texts)})", lambda v: how[word](*(truth(v) for truth in truths))
    (i, j), c, word = rng.integers(4, size=2), int(rng.integers(-2, 3)) / 2, rng.choice(list(COMPARISONS))
    a, b = (("X_0", "X_1", "Y_0", "Y_1")[each] for each in (i, j))
    text, sides = [
        (f"{a} {c}", lambda v: (v[:, i], c)),
        (f"(- {c}) (* 2 {a})", lambda v: (-c, 2 * v[:, i])),
        (f"(- {a} {b} 1) (/ (+ {b} {c}) -2.0)", lambda v: (v[:, i] - v[:, j] - 1, (v[:, j] + c) / -2)),
    ][rng.integers(3)]
    return f"({word} {text})", lambda v: COMPARISONS[word](*sides(v))


def test_boxes_and_conditions_hold_exactly_where_the_formula_does(tmp_path):
    rng = np.random.default_rng(0)
    values = torch.cartesian_prod(*[torch.arange(-2, 3).double() / 2] * 4)
    x, laid_out = values[:, :2], values[:, [2, 3, 0, 1]]
    for _ in range(150):
        (first, one), (second, other) = formula(rng, 2), formula(rng, 1)
        read, found = read_property(stated(tmp_path / "p.vnnlib", 2, 2, first, second)), torch.zeros(len(x), dtype=bool)
        for box, (least, most) in enumerate(zip(read.least, read.most, strict=True)):
            found |= ((least <= x) & (x <= most)).all(1) & read.conditions.met(laid_out, torch.full((len(x),), box))
        assert torch.equal(found, one(values) & other(values)), (first, second)


def test_a_file_as_windows_saves_it_and_gzipped_reads_the_same(tmp_path):
    plain = stated(tmp_path / "p.vnnlib", 2, 1, "(>= Y_0\n 1e-05) ; é\n", box=("-2.5E-1", 1))
    (tmp_path / "p.gz").write_bytes(gzip.compress(plain.read_text().replace("\n", "\r\n").encode("utf-8-sig")))
    for read in map(read_property, (plain, tmp_path / "p.gz")):
        assert read.least.tolist() == [[-0.25, -0.25]] and read.conditions.limit.tolist() == [[-1e-05]]


@pytest.mark.parametrize(
    ("assertion", "message"),
    [
        ("(<= Y_7 0)", "line 8: Undeclared identifier: 'Y_7'"),
        ("(<= (* X_0\n Y_0) 0)", "line 8: only linear terms"),
        ("(xor (<= Y_0 0) (<= Y_0 1))", "line 8: .*'xor'"),
        ("(<= Y_0 0", "line 9"),
        ("(<= Y_0 (/ 1 0))", "line 8: .*zero"),
        ("(<= Y_0 1e999)", "line 8: a number is not finite"),
        ("(not " * 5000 + "true" + ")" * 5000, "line 8"),
        ("(and " + "(or (<= Y_0 0) (<= Y_0 1))" * 60 + ")", "line 8: multiplied out"),
    ],
    ids=lambda text: text[:12],
)
def test_faults_name_their_line(tmp_path, assertion, message):
    with pytest.raises(BadInstance, match=f"p.vnnlib, {message}"):
        read_property(stated(tmp_path / "p.vnnlib", 2, 1, assertion))


def test_an_input_needs_both_bounds(tmp_path):
    with pytest.raises(BadInstance, match="X_0 has no upper bound"):
        read_property(stated(tmp_path / "p.vnnlib", 1, 1, "(>= X_0 0)", box=None))
