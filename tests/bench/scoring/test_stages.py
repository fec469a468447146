"""Verifiers and attacks as stages, and the bracket that each point keeps."""

import numpy as np
import pytest
import torch

import sepbench
from sepbench.scoring import work
from support.line import Honest, across, breakable, idle, line_task, score, sign_layer


def margins(query):
    return query.x[:, 0].abs().double()


def test_cheap_proofs_then_attacks_then_searches_each_see_only_undecided_points():
    seen = []

    def noting(name, answer):
        def stage(target, query):
            seen.append((name, margins(query), query))
            return answer(target, query)

        return stage

    def verifier(setting):
        cheap = noting("cheap", lambda target, query: sepbench.Evidence(margins(query) / 2))
        search = noting("search", lambda target, query: sepbench.Evidence(margins(query)))
        return [sepbench.Method("search", search, chunk=16, budget=7), sepbench.Method("cheap", cheap, "cheap proof")]

    def attack(setting):
        def answer(target, query):
            return sepbench.Evidence(candidates=across(setting)(target, query.x, query.y, query.reach))

        return sepbench.Method("attack", noting("attack", answer))

    row = score(attacks=[attack], verifiers=[verifier], eps=0.2).iloc[0]
    assert row.status == "exact" and row.adv_risk == breakable(line_task(), 0.2)
    assert row.proof == "claimed: search+cheap"
    assert list(dict.fromkeys(name for name, _, _ in seen)) == ["cheap", "attack", "search"]
    searched = [(margin, query) for name, margin, query in seen if name == "search"]
    assert len(searched) > 1 and all(len(query) <= 16 and query.budget == 7 for _, query in searched)
    for margin, query in searched:
        assert 0.2 < margin.min() <= margin.max() < 0.4001
        assert torch.equal(query.lower, margin / 2) and query.open(query.reach).all()


def test_a_named_verifiers_counterexamples_count():
    def verifier(setting):
        return lambda target, query: sepbench.Evidence(candidates=across(setting)(target, query.x, query.y, 1.0))

    rows = score(attacks=[idle], verifiers=[verifier])
    assert list(rows.adv_risk) == [breakable(line_task(), eps) for eps in rows.eps]


def test_a_row_of_named_attacks_shows_those_attacks_alone():
    row = sepbench.benchmark(line_task(), model=sign_layer(), attacks=[idle], eps=0.2).iloc[0]
    assert row.adv_risk == row.separation < row.adv_risk_certified == breakable(line_task(), 0.2)


def test_a_false_verifier_is_named():
    def hopeful(setting):
        return lambda target, query: sepbench.Evidence(torch.full_like(query.lower, query.reach))

    with pytest.raises(sepbench.FalseCertificate, match="verifier 'hopeful'"):
        score(verifiers=[hopeful])


def test_no_verifier_means_no_certificate():
    rows = score(lambda setting: Honest(), verifiers=["none"])
    assert set(rows.status) == {"attack only"} and set(rows.verifier) == {"none"}


def test_each_point_keeps_its_bracket_and_its_place_in_the_users_data():
    x, y = line_task().test.x.numpy(), line_task().test.y.numpy()
    rows = score(lambda setting: Honest(), task=sepbench.Task.from_arrays(x + 100, y, x, y), eps=0.5)
    points = rows.attrs["details"].points
    margin = np.abs(x[points["index"].to_numpy(int), 0])
    assert (points.lower <= margin).all() and (margin <= points.upper).all()
    assert points.lower.to_numpy() == pytest.approx(margin, abs=1e-6)
    assert points.upper[margin < 0.49].to_numpy() == pytest.approx(margin[margin < 0.49], rel=0.015)


def test_chunks_change_no_rate(monkeypatch):
    whole = score(lambda setting: Honest(boast=0.5))
    monkeypatch.setattr(work, "_CHUNK", 64)
    chunked = score(lambda setting: Honest(boast=0.5))
    for table in (lambda rows: rows[["adv_risk", "adv_risk_certified"]], lambda rows: rows.attrs["details"].points):
        assert table(chunked).equals(table(whole))
