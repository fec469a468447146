"""Each check is shown a plugin that is wrong in just its way, and must be the one to object."""

from pathlib import Path
from unittest import SkipTest

import pytest

import sepbench
from sepbench.authoring.checks import run_checks

FAULTY = Path(__file__).with_name("faulty_plugins.py")
EXAMPLE = Path(__file__).parents[3] / "examples" / "sepbench-prototypes" / "sepbench_prototypes.py"


def having(outcome, target, **options):
    return [result.name for result in run_checks(target, [FAULTY], **options) if result.outcome == outcome]


def faults(kind, names):
    return [(f"faulty-{kind}:fault={name}", name.partition("/")[0]) for name in names.split()]


@pytest.mark.parametrize(
    ("spec", "check"),
    [
        *faults("defense", "builds shapes shapes/float shapes/squeezed label-range seeding batch-independence"),
        *faults("defense", "inputs-unchanged inputs-unchanged/data gradients candidates redraw reported-values"),
        *faults("defense", "certificate certificate/norm certificate/alpha cells cells/padding"),
        *faults("attack", "builds shapes within-eps within-box query-budget inputs-unchanged seeding finds-errors"),
        *faults("dataset", "builds shapes seeding every-class shuffled held-out closed-form"),
        *faults("model", "label-range seeding learns gradients stored-weights"),
        ("faulty-model:fault=shapes", "builds"),
        *faults("verifier", "builds shapes seeding proves-something certificate"),
    ],
)
def test_only_the_right_check_fails(spec, check):
    assert having("failed", spec) == [check]


def test_undeclared_randomness_is_named_first():
    assert having("failed", "faulty-defense:fault=repeatable")[0] == "repeatable"


@pytest.mark.parametrize("kind", ["defense", "attack", "dataset", "model", "verifier"])
def test_without_its_fault_the_plugin_passes_every_check(kind):
    assert {result.outcome for result in run_checks(f"faulty-{kind}", [FAULTY])} == {"passed"}


@pytest.mark.parametrize(
    "spec",
    [
        *("undefended", "gaussian", "kernel:points=200", "pruned-nn"),
        *("cube:scheme=B,diameter=0.4", "ball-carving:diameter=1", "lipschitz:diameter=1"),
        *("strong", "oblivious", "linear:epochs=20", "mlp:epochs=5", "cnn:epochs=5", "own", "brittle:base=own"),
        *("gaussians", "spheres", "circles", "hard", "digits", "iris", "wine", "breast-cancer"),
        pytest.param(EXAMPLE, id="example"),
    ],
)
def test_built_ins_pass(spec):
    results = list(run_checks(spec))
    assert [result for result in results if result.outcome == "failed"] == []
    assert sum(result.outcome == "passed" for result in results) >= 6


def test_checks_speak_pytests_language():
    checks = {check.name: check for check in sepbench.conformance_checks("faulty-defense:fault=shapes", [FAULTY])}
    checks["builds"]()
    with pytest.raises(AssertionError, match=r"returned shape \(1, 1\)"):
        checks["shapes"]()
    with pytest.raises(SkipTest, match="no cells"):
        next(check for check in sepbench.conformance_checks("undefended") if check.name == "cells")()


def test_a_plugin_can_be_checked_on_the_data_that_it_needs():
    assert having("skipped", "faulty-defense:fault=needs-plane") == ["builds"]
    assert "certificate" in having("passed", "faulty-defense:fault=needs-plane", dataset="faulty-dataset")


@pytest.mark.parametrize(
    ("source", "message"), [(None, "No such file"), ("x = 1", "declares no plugin"), ("def", "SyntaxError")]
)
def test_a_file_without_a_usable_plugin_is_refused(tmp_path, source, message):
    if source is not None:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(sepbench.InputError, match=message):
        sepbench.conformance_checks(tmp_path / "mine.py")


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(sepbench.InputError, match="Did you mean 'undefended'"):
        sepbench.conformance_checks("undefnded")


def test_a_defense_that_needs_images_is_checked_on_images(tmp_path):
    (tmp_path / "blur.py").write_text(
        "import sepbench, torch\n"
        "@sepbench.defense('blur')\n"
        "def blur(setting):\n"
        "    '''A mean blur.'''\n"
        "    c, h, w = setting.shape[0], setting.shape[1], setting.shape[2]\n"
        "    return lambda x: setting.base(torch.nn.functional.avg_pool2d(x.view(-1, c, h, w), 3, 1, 1).flatten(1))\n"
    )
    outcomes = {result.name: result.outcome for result in run_checks(tmp_path / "blur.py")}
    assert outcomes["batch-independence"] == "passed"
    assert "failed" not in outcomes.values()
