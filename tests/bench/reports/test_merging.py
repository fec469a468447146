import pytest

from sepbench import InputError
from sepbench.reports.folders.merging import Material, merge, only
from sepbench.reports.folders.totals import totals
from sepbench.reports.standings.contests import contests
from sepbench.reports.text.layout import row_slugs
from support.report_tables import job, joined, losing, result, scored, tables


def entries(*sources):
    merged = merge([Material(each) for each in sources]).tables
    return [entry for contest in contests(merged.results, merged.points) for entry in contest.entries]


def test_the_later_row_counts_and_brings_its_own_points():
    old, new = joined(scored("a", losing(range(40))), scored("b", losing(range(9)))), joined(scored("a", losing([7])))
    found = {entry.label: entry.attacked.losses.counts.nonzero()[0].tolist() for entry in entries(old, new)}
    assert found == {"a": [7], "b": list(range(9))}


@pytest.mark.parametrize(
    "change",
    [
        {"adversary_version": "2"},
        {"points_digest": "other"},
        {"verifier": "none"},
        {"grid": "0.1+0.5", "chosen": "k=2"},
    ],
    ids=str,
)
def test_rows_that_differ_stand_side_by_side_although_their_records_share_a_name(change):
    old, new = (
        joined(scored("a", losing(range(40)), chosen="k=1")),
        joined(scored("a", losing([7]), **{"chosen": "k=1"} | change)),
    )
    assert sorted(entry.attacked.losses.counts.sum() for entry in entries(old, new)) == [1, 40]


def test_an_edited_defense_replaces_its_row_whatever_it_chose():
    (entry,) = entries(tables([result("a", 40, chosen="k=1")]), tables([result("a", 2, chosen="k=2")]))
    assert entry.attacked.mean == 0.01


def test_a_mended_job_is_no_longer_listed_as_failed():
    failed = [job(name, outcome="failed", run="old") for name in "ab"]
    merged = merge([Material(tables(skipped=failed, runs=[{"run": "old"}])), Material(tables([result("a", 2)]))]).tables
    assert (merged.skipped["label"].tolist(), merged.runs["run"].tolist()) == (["b"], ["old"])


def test_merging_twice_counts_attacks_once():
    source = Material(tables([result("a", 2, record="r")], [job("a", attack="pgd", record="r", queries=5)]))
    assert merge([source, source]).tables.attacks["queries"].tolist() == [5]


def test_only_keeps_what_is_named_of_each_kind():
    source = Material(tables([result(name, 2, dataset=dataset) for name in "abc" for dataset in ("x", "y")]))
    assert only(source, ["a", "c", "y"]).tables.results["record"].tolist() == ["y/a/mlp/0", "y/c/mlp/0"]
    with pytest.raises(InputError, match="no dataset, model or defense is called 'z'"):
        only(source, ["z"])


def test_the_attacks_of_two_versions_of_the_adversary_are_not_added_up():
    old, new = (
        Material(
            tables([result("a", 2, record=v, adversary_version=v)], [job("a", attack="pgd", record=v, alone=count)])
        )
        for v, count in (("1", 5), ("2", 7))
    )
    merged = merge([old, new]).tables
    assert (len(merged.results), merged.attacks["alone"].tolist()) == (2, [7])


def test_rows_under_different_threat_models_never_meet_or_replace_each_other():
    long = "income moves in units of 500, counts stay whole, and age only "
    threats = ("", long + "increases", long + "decreases")
    sources = [
        Material(tables([result("a", i, threat=threat, record=str(i))], [job("a", threat=threat, attack="pgd")]))
        for i, threat in enumerate(threats)
    ]
    merged = merge(sources).tables
    every = contests(merged.results)
    assert sorted((c.declared, len(c.entries)) for c in every) == sorted((threat, 1) for threat in threats)
    assert len(totals(merged.attacks)) == len(set(row_slugs(every).values())) == 3
