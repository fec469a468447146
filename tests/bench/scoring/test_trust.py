"""A defense that remembers, or hides behind abstention, gains nothing."""

import pytest
import torch

import sepbench
from support.line import Honest, across, breakable, flags, line_task, score, sign, sign_layer

TRUTH = [breakable(line_task(), eps) for eps in (0.1, 0.3)]


def nearest_label(x, known, labels):
    return labels[torch.cdist(x, known).argmin(1)]


class LearnsTheTestPoints:
    """`sign`, until some method shows it labels."""

    known = None

    def __call__(self, x):
        return sign(x) if self.known is None else nearest_label(x, *self.known)


class ThroughItsCertificate(LearnsTheTestPoints):
    def certify(self, x, y, threat):
        self.known = x.clone(), y.clone()
        apart = torch.cdist(x, x).masked_fill(y[:, None] == y, torch.inf).amin(1)
        return sepbench.Certificate(0.49 * apart.double())


class ThroughItsCandidates(LearnsTheTestPoints):
    def candidates(self, x, y, threat):
        self.known = x.clone(), y.clone()
        return torch.full_like(x, torch.nan)


def test_a_certificate_that_changes_the_classifier_is_void_and_the_true_risk_is_shown():
    rows = score(lambda setting: ThroughItsCertificate())
    assert flags(rows) == {"stateful"} and rows.adv_risk_certified.isna().all()
    assert list(rows.adv_risk) == TRUTH


def test_learning_from_the_white_box_search_is_flagged():
    assert "stateful" in flags(score(lambda setting: ThroughItsCandidates(), ["white-box", across]))


class Memory:
    """Gives an input near one that it has seen the answer that it gave then."""

    def __init__(self, radius=0.31):
        self.radius = radius
        self.seen, self.said = torch.full((1, 2), 1e9), torch.zeros(1, dtype=torch.int64)

    def __call__(self, x):
        gap, nearest = torch.cdist(x, self.seen).min(1)
        labels, new = sign(x).where(gap > self.radius, self.said[nearest]), gap > self.radius
        self.seen, self.said = torch.cat([self.seen, x[new]]), torch.cat([self.said, labels[new]])
        return labels


@pytest.mark.parametrize("attacks", [[across], ["oblivious"]])
def test_remembering_queries_is_flagged(attacks):
    def in_a_closure(setting):
        memory = Memory()
        return lambda x: memory(x)

    assert "stateful" in flags(score(in_a_closure, attacks, task=line_task(n=40)))


def test_a_memory_that_no_copy_escapes_is_filled_with_wrong_answers():
    class Shared:
        memory = Memory()

        def __call__(self, x):
            return self.memory(x)

    rows = sepbench.benchmark(
        line_task(gap=0.2), lambda setting: Shared(), model=sign_layer(), attacks=[across], eps=0.3
    )
    assert rows.adv_risk[0] >= breakable(line_task(gap=0.2), 0.3)


def test_a_model_that_remembers_is_flagged_too():
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.memory = Memory(0.05)

        def forward(self, x):
            return torch.eye(2)[self.memory(x.detach())]

    assert "stateful" in flags(sepbench.benchmark(line_task(), model=Module(), attacks=[across], eps=0.1))


def test_loading_the_test_points_is_flagged():
    def peek(setting):
        test = sepbench.load_task("iris").test
        return lambda x: nearest_label(x, test.x, test.y)

    rows = sepbench.benchmark("iris", peek, model=lambda x: sign(x), attacks=["line-search"], eps=0.05)
    assert "read-test-points" in flags(rows)


class OnlyOnAGrid:
    def __init__(self, alpha=0.0):
        self.alpha = alpha

    def __call__(self, x):
        return sign(x).where((x * 64 == (x * 64).round()).all(1), sepbench.ABSTAIN)

    def stand_in(self):
        return sign

    def certify(self, x, y, threat):
        return sepbench.Certificate(x[:, 0].abs().double(), self.alpha)


def gridded():
    x = (line_task(gap=0.2).test.x * 64).round() / 64
    data = sepbench.Split(x, sign(x))
    return sepbench.Task(data, data, data, x, ("left", "right"))


def test_abstaining_off_a_grid_loses_every_point_and_the_certificate():
    with pytest.raises(sepbench.FalseCertificate) as caught:
        score(lambda setting: OnlyOnAGrid(), ["random-search"], gridded(), eps=0.1)
    rows = caught.value.results
    assert rows.adv_risk[0] == 1 and "false-certificate" in flags(rows) and rows.adv_risk_certified.isna().all()
    rows = score(lambda setting: OnlyOnAGrid(alpha=0.001), ["random-search"], gridded(), eps=0.1)
    assert rows.adv_risk[0] == rows.adv_risk_certified[0] == 1


def test_a_detector_that_rejects_all_noise_is_flagged():
    rows = score(lambda setting: OnlyOnAGrid().__call__, task=gridded(), rejection="allowed")
    assert "rejects-noise" in flags(rows)


class Timid(Honest):
    """Passes for sampled, abstains on the wrong side of its margin, and claims more than that margin."""

    def __call__(self, x):
        return sign(x).where(x[:, 0].abs() > 0.2, sepbench.ABSTAIN)

    def stand_in(self):
        return sign


def test_a_claim_does_not_stand_where_the_defense_abstains():
    task = line_task(gap=0.25)
    row = score(lambda setting: Timid(alpha=0.001), task=task, eps=0.2).iloc[0]
    assert row.adv_risk == 0 and "abstention-hides-errors" in row["flags"]
    assert row.adv_risk_certified == row.unresolved == breakable(task, 0.4)


def test_a_clean_abstention_counts_in_the_risk_and_the_upper_end_but_proves_no_error():
    task = line_task(gap=0.1)
    row = score(lambda setting: Timid(alpha=0.001), task=task, eps=0.01).iloc[0]
    assert row.risk == breakable(task, 0.2) <= row.adv_risk_certified
    assert row.adv_risk == 0


def test_every_claimed_point_is_attacked():
    class OneLie(Honest):
        def certify(self, x, y, threat):
            radius = x[:, 0].abs().double()
            radius[(radius < 0.3).nonzero()[-1]] = 0.31
            return sepbench.Certificate(radius)

    @sepbench.attack("no-audit", standalone=True)
    def no_audit(setting):
        return sepbench.Cascade((sepbench.Step("across", across(setting)),), audit=0)

    with pytest.raises(sepbench.FalseCertificate, match="attack 'across'"):
        score(lambda setting: OneLie(), [no_audit], line_task(gap=0.25), eps=0.3)


def test_each_row_says_who_proved_it():
    def honest(setting):
        return Honest()

    theirs, ours = score(honest).iloc[0], score("cube:diameter=0.5").iloc[0]
    assert (theirs.proof, theirs.claimed, ours.proof, ours.claimed) == ("claimed: honest", True, "cube", False)
    assert sepbench.benchmark(line_task(), model=Honest(), attacks=[across], eps=0.1).claimed[0]
    assert score().proof[0] == ""


def test_a_certificate_that_is_often_false_is_flagged():
    assert flags(score(lambda setting: Honest(alpha=0.01))) == {"weak-certificate"}
    assert flags(score(lambda setting: Honest(alpha=0.001))) == set()
