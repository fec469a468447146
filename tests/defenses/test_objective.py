import math

import sepbench


def test_a_hopeless_eps_does_not_make_a_constant_classifier_win():
    built = sepbench.build("breast-cancer", "ball-carving", eps=(0.01, 0.03, 0.07, 0.1), norm=math.inf)
    test = built.task.test
    constant = 1 - test.y.bincount().max() / len(test)
    assert (built.classifier(test.x) != test.y).float().mean() < constant / 2


def test_the_ladder_goes_past_a_lucky_huge_cell():
    built = sepbench.build("circles", "lipschitz:scheme=B", eps=(0.001, 0.02, 0.08, 0.2))
    assert built.classifier.chosen()["diameter"] < 1
