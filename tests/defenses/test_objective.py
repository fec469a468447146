import math

import sepbench


def test_a_hopeless_eps_does_not_make_a_constant_classifier_win():
    built = sepbench.build("breast-cancer", "ball-carving", eps=(0.01, 0.03, 0.07, 0.1), norm=math.inf)
    test = built.task.test
    constant = 1 - test.y.bincount().max() / len(test)
    assert (built.classifier(test.x) != test.y).float().mean() < constant / 2


def test_one_eps_is_tuned_for_its_certified_risk_alone():
    built = sepbench.build("circles", "cube:scheme=A", eps=0.2)
    test = built.task.test[:300]
    assert (built.classifier.certify(test.x, test.y, built.setting.threat).radius < 0.2).double().mean() < 0.4


def test_the_ladder_goes_past_a_lucky_huge_cell():
    built = sepbench.build("circles", "lipschitz:scheme=B", eps=(0.001, 0.02, 0.08, 0.2))
    assert built.classifier.chosen()["diameter"] < 1
