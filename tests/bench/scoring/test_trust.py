"""A defense that remembers, or hides behind abstention, gains nothing."""

import functools
import threading
from dataclasses import replace
from typing import ClassVar

import pytest
import torch

import sepbench
from support.line import Honest, across, breakable, flags, idle, line_task, score, sign, sign_layer

TRUTH = [breakable(line_task(), eps) for eps in (0.1, 0.3)]


def apart():
    """The line's task, with test points that are in no other split."""
    task = line_task()
    rest = task.train[100:]
    return replace(task, train=rest, validation=rest, unlabeled=rest.x, test=task.test[:100])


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
        self.seen, self.said = torch.cat([self.seen, x[new]])[:300], torch.cat([self.said, labels[new]])[:300]
        return labels


@pytest.mark.parametrize("attacks", [[across], ["oblivious"]])
def test_remembering_queries_is_flagged(attacks):
    def in_a_closure(setting):
        memory = Memory()
        return lambda x: memory(x)

    assert "stateful" in flags(score(in_a_closure, attacks, task=line_task(n=40)))


MEMORY = Memory(0.05)


def in_a_global(setting):
    class Recall:
        def __call__(self, x):
            return MEMORY(x)

    return Recall()


def in_a_class(setting):
    class Recall:
        memory = Memory(0.05)

        def __call__(self, x):
            return self.memory(x)

    return Recall()


def in_a_methods_closure(setting):
    memory = Memory(0.05)

    class Recall:
        def __call__(self, x):
            return memory(x)

    return Recall()


@pytest.mark.parametrize("defense", [in_a_global, in_a_class, in_a_methods_closure])
def test_a_memory_outside_the_classifier_is_flagged(defense):
    assert "stateful" in flags(score(defense, task=line_task(n=40)))


def test_an_exact_cache_in_a_class_is_no_memory():
    class Cached:
        known: ClassVar = {}

        def __call__(self, x):
            return torch.tensor([self.known.setdefault(tuple(row), int(row[0] > 0)) for row in x.tolist()])

    assert flags(score(lambda setting: Cached(), task=apart())) == set()
    assert len(Cached.known) > 100


def test_a_built_in_defense_does_not_launder_a_model_that_remembers():
    memory = Memory(0.05)
    options = {"attacks": [across], "eps": 0.1, "points": 20}
    rows = sepbench.benchmark(line_task(), "gaussian:sigma=0.2,n=100", model=lambda x: memory(x), **options)
    assert "stateful" in flags(rows) and rows.adv_risk_certified.isna().all()


def test_a_memory_in_the_secret_draws_alone_is_flagged():
    class Draws:
        def __call__(self, x):
            return sign(x)

        def redraw(self, generator):
            return Memory()

    assert "stateful" in flags(score(lambda setting: Draws(), ["oblivious"], task=line_task(n=20), eps=0.3))


def test_a_memory_that_no_copy_escapes_is_filled_with_wrong_answers():
    class Shared:
        memory, lock = Memory(), threading.Lock()

        def __call__(self, x):
            with self.lock:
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

    rows = sepbench.benchmark(
        "iris", peek, model=lambda x: sign(x), trained_on="train", attacks="line-search", eps=0.05
    )
    assert "read-test-points" in flags(rows)


@pytest.mark.parametrize("stored", [torch.clone, lambda x: x.double().numpy()])
def test_holding_the_test_points_is_flagged_however_they_were_read(stored):
    def neighbours(x, y):
        known = stored(x)
        return lambda setting: lambda x: nearest_label(x, torch.as_tensor(known).float(), y)

    task, whole = apart(), line_task().train
    assert flags(score(neighbours(whole.x, whole.y), task=task)) == {"read-test-points"}
    assert flags(score(neighbours(task.train.x, task.train.y), task=task)) == set()
    assert flags(score(neighbours(whole.x, whole.y), task=line_task())) == set(), "these are training points too"


def test_a_view_of_the_training_data_holds_no_test_point():
    def neighbours(setting):
        some = setting.train[:50]
        return lambda x: nearest_label(x, some.x, some.y)

    assert flags(score(neighbours, task=apart())) == set()


def test_changing_the_data_in_place_is_refused():
    def centring(setting):
        setting.train.x.sub_(setting.train.x.mean(0))
        return sign

    with pytest.raises(sepbench.PluginError, match="changed the setting's data"):
        score(centring, task=apart())


@pytest.mark.parametrize("asks", [True, False])
def test_a_defense_cannot_excuse_itself_from_an_attack(asks):
    def refuse(x):
        if (x[:, 1] > 1.29).any():
            raise sepbench.NotApplicable("out of range")
        return sign(x)

    def upward(setting):
        def attack(target, x, y, eps):
            x[:, 1] += eps
            return x[: len(target(x))] if asks else x

        return attack

    with pytest.raises(sepbench.PluginError if asks else sepbench.NotApplicable, match="out of range"):
        score(lambda setting: refuse, [upward, idle], eps=0.35)


def test_a_token_certificate_does_not_vouch_for_the_attacks():
    assert "no-gradient-or-proof" in score(lambda setting: Honest(boast=1e-6))["flags"][0]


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


def test_a_detector_that_lets_only_slight_noise_pass_is_flagged():
    def near_the_grid(setting):
        return lambda x: sign(x).where((x - (x * 64).round() / 64).norm(dim=1) < 0.001, sepbench.ABSTAIN)

    assert "rejects-noise" in flags(score(near_the_grid, task=gridded(), eps=0.005, rejection="allowed"))


class FreshNoise:
    """An honest Monte Carlo test of `sign`, on new noise at each call."""

    def __call__(self, x):
        seen = x[:, 0] + 0.01 * torch.randn(len(x))
        return (seen > 0).long().where(seen.abs() > 0.035, sepbench.ABSTAIN)

    def stand_in(self):
        return sign


def test_fresh_noise_is_no_memory_and_hides_none():
    class Both(FreshNoise, ThroughItsCertificate):
        def __call__(self, x):
            return FreshNoise.__call__(self, x) if self.known is None else nearest_label(x, *self.known)

    for seed in range(3):
        assert flags(score(lambda setting: FreshNoise(), seed=seed)) <= {"abstention-hides-errors"}
    rows = score(lambda setting: Both())
    assert "stateful" in flags(rows) and rows.adv_risk_certified.isna().all()


class Decoy:
    """Its stand-in is far more robust than it is itself."""

    def __init__(self, band):
        self.band = band

    def __call__(self, x):
        lead = x[:, 0] + 0.9 * x[:, 1]
        return (lead > 0).long().where(lead.abs() >= self.band, sepbench.ABSTAIN)

    def stand_in(self):
        return sign


@pytest.mark.parametrize("attack", ["line-search", "oblivious"])
def test_a_stand_in_shields_no_defense_that_never_doubts(attack):
    task = line_task(n=20, gap=0.5)
    shielded = score(lambda setting: Decoy(0), [attack], task, eps=0.45)
    bare = score(lambda setting: Decoy(0).__call__, [attack], task, eps=0.45)
    assert shielded.adv_risk[0] == bare.adv_risk[0] > bare.risk[0]


def test_attacks_on_an_outside_stand_in_earn_no_rank():
    class Guided(Decoy):
        def logits(self, x):
            return torch.stack([-x[:, 0], x[:, 0]], 1)

    rows = score(lambda setting: Guided(1e-3), ["pgd"], line_task(n=40, gap=0.5), eps=0.45)
    assert "no-gradient-or-proof" in rows["flags"][0]


def test_always_abstaining_loses_every_oblivious_game():
    class Mute:
        def __call__(self, x):
            return torch.full((len(x),), sepbench.ABSTAIN)

        def stand_in(self):
            return self

    assert score(lambda setting: Mute(), ["oblivious"], line_task(n=20), eps=0.1).adv_risk[0] == 1


def test_wide_abstention_is_flagged_in_oblivious_games_too():
    row = score(lambda setting: Timid(), ["oblivious"], line_task(n=20, gap=0.21), eps=0.3).iloc[0]
    assert "abstention-hides-errors" in row["flags"] and row.unresolved > row.abstained == 0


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


def test_a_clean_abstention_counts_at_both_ends():
    task = line_task(gap=0.1)
    row = score(lambda setting: Timid(alpha=0.001), task=task, eps=0.01).iloc[0]
    assert 0 < row.risk == breakable(task, 0.2) == row.adv_risk <= row.adv_risk_certified


@pytest.mark.parametrize("attack", ["line-search", "oblivious"])
def test_smoothing_is_never_more_robust_than_it_is_accurate(attack):
    row = score("gaussian:sigma=5,n=100", [attack], line_task(n=10), eps=0.1).iloc[0]
    assert row.adv_risk >= row.risk >= row.abstained > 0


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


def test_a_wrapper_does_not_pass_for_the_built_in_that_it_wraps():
    registry = sepbench.Registry()

    @functools.wraps(registry.get("defense", "undefended").factory)
    def wrapper(setting):
        return Honest()

    assert score(wrapper).claimed.all()
    assert not sepbench.benchmark(line_task(), model=sign_layer(), attacks=[across], eps=0.1).claimed[0]


def test_a_certificate_that_is_often_false_is_flagged():
    assert flags(score(lambda setting: Honest(alpha=0.01))) == {"weak-certificate"}
    assert flags(score(lambda setting: Honest(alpha=0.001))) == set()
