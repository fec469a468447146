"""Every check holds on measurements made up to agree with the paper, and fails on contrary ones."""

import math
from dataclasses import replace

import pytest

from sepbench.claims import bounds, cost, cut, dimension, floor, kernel, oblivious
from sepbench.claims.draws import cube_cut
from sepbench.claims.evidence import Estimate, Measurement
from sepbench.claims.experiment import Finding
from sepbench.claims.page import render


def around(value):
    return Estimate(value, 0.97 * value, 1.03 * value)


def curve(panel, series, xs, measured, theory=lambda x: math.nan):
    title = panel if isinstance(panel, str) else panel.title
    return [Measurement(title, series, x, around(measured(x)), theory(x)) for x in xs]


def fixed(value):
    return lambda x: value


def over_base_risk(risk):
    return lambda d: 2 * risk * (1 + math.exp(0.01 * d))


def cuts(d):
    return lambda radius: cube_cut(radius, d)


AGREEING = {
    kernel: [
        *curve(kernel.RATIO, kernel.KERNEL, (25, 500), over_base_risk(0.5), over_base_risk(0.25)),
        *curve(kernel.RATIO, kernel.CUBE, (25, 500), fixed(1), fixed(2)),
        *curve(kernel.RATIO, kernel.NEGATIVE, (25, 500), over_base_risk(0.5)),
        *curve(kernel.SWEEP, kernel.KERNEL, (1, 10), fixed(0.125), fixed(0.0625)),
        *curve(kernel.SWEEP, kernel.ONE_SCALE, (1, 10), fixed(0)),
    ],
    floor: [
        row
        for name in floor.TRIALS
        for series in (floor.ATTACKED, floor.CERTIFIED)
        for row in curve(name, series, (0.1, 0.2), float, float)
    ],
    cut: [
        row
        for d, panel in cut.PANELS.items()
        for series in (cut.CUBE, cut.CARVING)
        for row in curve(panel, series, cut.RADII, cuts(d), cuts(d))
    ],
    bounds: [
        *curve(bounds.RISK, "cube", (0.1, 1), fixed(0.01), fixed(0.05)),
        *curve(bounds.ADVERSARIAL, "cube", (0.1, 1), fixed(0.1), fixed(0.3)),
    ],
    dimension: [
        *curve(dimension.AMBIENT, dimension.CARVING, (2, 16), fixed(0.03)),
        *curve(dimension.AMBIENT, dimension.CUBE, (2, 16), lambda d: d / 32, lambda d: d / 32),
        *curve(dimension.OWN, dimension.CARVING, (1, 5), lambda own: own / 40),
    ],
    oblivious: [
        *curve(oblivious.LIPSCHITZ, "d = 2", oblivious.STEPS, lambda t: 1.6 * t, lambda t: 1.6 * t),
        *curve(oblivious.CARVING, "d = 2", oblivious.STEPS, lambda t: 3 * t),
        *curve(oblivious.REDRAWN, "d = 2", (1, 16), lambda k: 0.01 * math.sqrt(k), lambda k: 0.01 * k),
    ],
    cost: [
        *curve(cost.COLD_CALLS, "cube B", (100, 10_000), fixed(11), fixed(80)),
        *curve(cost.WARM_CALLS, "cube B", (100, 10_000), fixed(0), fixed(0)),
        *(row for panel in (cost.COLD, cost.WARM) for row in curve(panel, "cube B", (100, 10_000), math.log)),
        *(row for panel in (cost.COLD, cost.WARM) for row in curve(panel, "ball-carving B", (100, 10_000), float)),
    ],
}

# For each judged check, in order: the panel and series to change, and what is then measured there.
CONTRARY = {
    kernel: [
        (kernel.RATIO.title, kernel.KERNEL, over_base_risk(0.2)),
        (kernel.RATIO.title, kernel.KERNEL, fixed(200)),
        (kernel.RATIO.title, kernel.CUBE, fixed(2.2)),
        (kernel.SWEEP.title, kernel.KERNEL, fixed(0.063)),
    ],
    floor: [("circles", floor.ATTACKED, fixed(0.1)), *((name, floor.CERTIFIED, fixed(0.2)) for name in floor.TRIALS)],
    cut: [("d = 4", cut.CUBE, fixed(0.001)), ("d = 4", cut.CUBE, lambda radius: 17 * radius)],
    bounds: [(bounds.RISK, "cube", fixed(0.06)), (bounds.ADVERSARIAL, "cube", fixed(0.32))],
    dimension: [
        (dimension.AMBIENT.title, dimension.CARVING, lambda d: d / 100),
        (dimension.OWN.title, dimension.CARVING, lambda own: 0.1 + own / 1000),
        (dimension.AMBIENT.title, dimension.CUBE, fixed(0.1)),
        (dimension.AMBIENT.title, dimension.CUBE, lambda d: d / 20),
    ],
    oblivious: [
        (oblivious.LIPSCHITZ.title, "d = 2", lambda t: 1.4 * t),
        (oblivious.LIPSCHITZ.title, "d = 2", lambda t: 2.2 * t),
        (oblivious.REDRAWN.title, "d = 2", lambda k: 0.01 * k**1.1),
        (oblivious.REDRAWN.title, "d = 2", fixed(0.01)),
    ],
    cost: [
        (cost.COLD_CALLS.title, "cube B", math.sqrt),
        (cost.WARM_CALLS.title, "cube B", fixed(0.001)),
        (cost.WARM.title, "cube B", math.sqrt),
        (cost.COLD.title, "ball-carving B", lambda q: q**1.5),
    ],
}


def found(module, rows):
    return Finding(module.EXPERIMENT, rows, module.judge(rows))


@pytest.mark.parametrize("module", AGREEING, ids=lambda module: module.EXPERIMENT.name)
def test_each_check_can_fail(module):
    agreeing = found(module, AGREEING[module])
    assert agreeing.holds
    assert "does not hold" not in render([agreeing], "command").decode()
    # The last check of the bounds is on the theory, and has its own test.
    assert sum(check.holds is not None for check in agreeing.checks) == len(CONTRARY[module]) + (module is bounds)
    for number, (panel, series, measured) in enumerate(CONTRARY[module]):
        rows = [
            replace(row, estimate=around(measured(row.x))) if (row.panel, row.series) == (panel, series) else row
            for row in AGREEING[module]
        ]
        contrary = found(module, rows)
        assert contrary.checks[number].holds is False, contrary.checks[number]
        assert not contrary.holds
        assert "does not hold" in render([contrary], "command").decode()


def test_a_vacuous_bound_confirms_nothing():
    assert not found(bounds, [replace(row, theory=0.9) for row in AGREEING[bounds]]).holds


def test_sampling_error_does_not_fail_a_bound():
    assert found(bounds, [replace(row, estimate=around(1.02 * row.theory)) for row in AGREEING[bounds]]).holds
