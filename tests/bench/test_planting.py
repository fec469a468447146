"""A planted error is real, a sound attack finds it, and a misled one fails the test."""

import math

import pytest
import torch

from sepbench import Model, NotApplicable, Threat, distance, global_seed
from sepbench.planting.readout import last_layer
from sepbench.planting.trial import plant_errors, planted
from sepbench.plugins.declaring import Plugin
from sepbench.plugins.models import given_model
from sepbench.plugins.specs import bind
from sepbench.scoring.contestant import Contestant
from support.arena import NORMS, at_distance, labels_of, registry
from support.command import sepbench
from support.hidden import WRAPPED, detector, preprocessing, small_network

EPS = {1: 1.5, 2: 0.5, math.inf: 0.1}
BIT_DEPTH = preprocessing("bit-depth")


def bound(factory):
    return bind(Plugin("defense", "hidden", factory), {}, "hidden", lambda path: path)


def plain(setting):
    return setting.base


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("defense", [plain, BIT_DEPTH, detector])
def test_the_error_is_within_eps_and_the_model_is_left_as_it_was(defense, norm):
    task, network = small_network()
    base, point, before = Model(network, 10), task.test[:1], network(task.test.x)
    contestant = Contestant.of(task, base, bound(defense), Threat(norm, (EPS[norm],), rejection="allowed"), 0)
    contestant.examine(task.test)
    with global_seed(0), planted(contestant, last_layer(base, point.x), point) as error:
        assert contestant.classifier(point.x) == point.y
        assert contestant.classifier(error) not in (point.y, -1)
    assert distance(error, point.x, norm) <= EPS[norm] and error.min() >= 0 and error.max() <= 1
    assert network(task.test.x).equal(before)


@pytest.mark.parametrize(
    ("defense", "wrapped"),
    [(plain, "rounding"), (plain, "softmax"), (BIT_DEPTH, ""), (preprocessing("jpeg"), ""), (detector, "")],
)
def test_strong_finds_what_is_planted(defense, wrapped):
    task, network = small_network()
    base = Model(WRAPPED[wrapped](network) if wrapped else network, 10)
    threat = Threat(math.inf, (0.1,), rejection="allowed" if defense is detector else "error")
    outcome = plant_errors(task, base, bound(defense), [[registry().bind("attack", "strong")]], threat, 2)
    assert (outcome.planted, outcome.found) == (2, (2,))


def test_one_score_stands_for_two_classes():
    task, layer = at_distance(30, 1.0)
    single = torch.nn.Linear(30, 1)
    single.load_state_dict({name: value[1:] for name, value in layer.state_dict().items()})
    attacks = [[registry().bind("attack", "apgd")]]
    assert plant_errors(task, given_model(single, task), bound(plain), attacks, Threat(2, (0.1,)), 3).found == (3,)


def test_a_model_without_a_last_layer_is_refused():
    task, network = small_network()
    with pytest.raises(NotApplicable, match=r"last nn\.Linear"):
        last_layer(Model(labels_of(network), 10), task.test.x)


PLANT = ("plant", "--dataset", "digits", "--model", "linear:epochs=3", "--points", 3)
PLUGIN = """
import sepbench

@sepbench.defense("sixteenths")
def sixteenths(setting):
    return lambda x: setting.base((x * 16).round() / 16)
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return "--plugin", tmp_path / "mine.py", "--norm", "inf"


def test_the_command_passes_a_sound_attack(plugin):
    outcome = sepbench(*PLANT, *plugin, "--eps", 0.1, "--attack", "apgd")
    assert outcome.code == 0 and "sixteenths: apgd found 3 of 3 planted errors, and luck 0" in outcome.out


def test_the_command_fails_a_blind_attack(plugin):
    outcome = sepbench(*PLANT, *plugin, "--eps", 0.1, "--attack", "random-search")
    assert outcome.code == 1 and outcome.out.startswith("FAILED")


def test_an_eps_that_the_defense_rounds_away_is_no_pass(plugin):
    outcome = sepbench(*PLANT, *plugin, "--eps", 0.01)
    assert outcome.code == 1 and "no error could be planted" in outcome.out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--eps", 0), "eps"),
        (("--eps", 1, "--attack", "oblivious"), "oblivious"),
        (("--eps", 1, "--rejection", "maybe"), "rejection"),
        (("--eps", 1, "--defense", "gausian"), "gaussian"),
    ],
)
def test_bad_input(flags, cause):
    outcome = sepbench(*PLANT, *flags)
    assert outcome.code == 2 and cause in outcome.err


def test_a_plugin_that_does_not_load_is_not_passed_over(tmp_path):
    (tmp_path / "mine.py").write_text("import nothing_of_the_kind")
    outcome = sepbench(*PLANT, "--eps", 1, "--plugin", tmp_path / "mine.py")
    assert outcome.code == 2 and "mine.py" in outcome.err
