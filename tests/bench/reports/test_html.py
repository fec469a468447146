import pytest

from sepbench.reports.site import write_leaderboard
from support.browser import chromium
from support.report_tables import HOSTILE, hostile_tables, result, tables

ROWS = [
    result("alpha", 4, 4, query_us=1200.0),
    result("beta", 20, 30, query_us=9.0, model="linear", flags="zero-gradients"),
    result("gamma", 2, query_us=80.0),
    result("alpha", 120, 120, eps=0.3, query_us=1200.0),
    result("delta", 9, 9, dataset="other", norm="inf", query_us=0.5),
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a leaderboard, and afterwards checks that it raised no error and loaded nothing else."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def visit(tables):
        write_leaderboard(tables, tmp_path, plots=False)
        page.goto((tmp_path / "index.html").as_uri())
        return page

    yield visit
    page.close()
    assert (errors, requests) == ([], [(tmp_path / "index.html").as_uri()])


def defenses(page):
    return page.locator("tbody td:nth-child(2):visible").all_text_contents()


def test_sorting_is_numeric_and_stays_within_a_board(visit):
    page = visit(tables(ROWS))
    assert defenses(page) == ["alpha", "beta", "gamma", "alpha", "delta"]
    for column, first_board in [
        ("µs/query", ["beta", "gamma", "alpha"]),
        ("µs/query", ["alpha", "gamma", "beta"]),
        ("Adv. risk", ["gamma", "alpha", "beta"]),
        ("Certified", ["alpha", "beta", "gamma"]),
        ("Certified", ["beta", "alpha", "gamma"]),
    ]:
        page.get_by_role("button", name=column).click()
        assert defenses(page) == [*first_board, "alpha", "delta"]


def test_filters_combine(visit):
    page = visit(tables(ROWS))
    for name, value, expected in [
        ("norm", "ℓ∞", "delta"),
        ("model", "linear", "beta"),
        ("status", "bracketed", "beta"),
    ]:
        page.select_option(f"[name={name}]", value)
        assert defenses(page) == [expected]
        page.select_option(f"[name={name}]", "")
    page.fill("[name=search]", "ALP")
    assert defenses(page) == ["alpha", "alpha"]
    page.check("[name=headline]")
    assert (defenses(page), page.text_content("output")) == (["alpha"], "1 row")
    assert page.locator("tbody:visible").count() == 1


def test_names_stay_text(visit):
    page = visit(hostile_tables())
    assert page.title() == "sepbench leaderboard"
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    for name in HOSTILE:
        page.select_option("[name=dataset]", name)
        assert defenses(page) == [name]
