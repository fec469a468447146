import shlex

import pytest

from sepbench.reports.site import write_leaderboard
from support.browser import chromium
from support.report_tables import HOSTILE, hostile_tables, joined, result, scored, tables

ROWS = [
    result("alpha", 4, 4, query_us=1200.0),
    result("beta", 20, 30, query_us=9.0, model="linear", flags="zero-gradients"),
    result("gamma", 2, query_us=80.0),
    result("alpha", 120, 120, eps=0.3, query_us=1200.0),
    result("delta", 9, 9, dataset="other", norm="inf", query_us=0.5),
]
LONG = "ball-carving:scheme=A,project=10,unlabeled=a/long/path/without/any/space/in/it.npz"
CROWDED = {
    "separation_all": 0.02,
    "n_all": 70_000,
    "model": "huggingface:name=microsoft/resnet-50",
    "query_us": 123456.0,
}


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a leaderboard, and afterwards checks that it raised no error and loaded nothing else."""
    errors, requests = [], set()
    listeners = {"pageerror": lambda error: errors.append(error), "request": lambda each: requests.add(each.url)}
    for event, listener in listeners.items():
        tab.on(event, listener)

    def visit(tables, width=1280):
        write_leaderboard(tables, tmp_path, plots=False)
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto((tmp_path / "index.html").as_uri())
        return tab

    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.emulate_media(media="screen")
    assert (errors, requests) == ([], {(tmp_path / "index.html").as_uri()})


def defenses(page):
    return page.locator(".name").all_text_contents()


def test_sorting_is_numeric_and_stays_within_a_board(visit):
    page = visit(tables(ROWS))
    page.select_option("[name=eps]", "all")
    assert defenses(page) == ["alpha", "beta", "gamma", "alpha", "delta"]
    for column, first_board in [
        ("time", ["beta", "gamma", "alpha"]),
        ("time", ["alpha", "gamma", "beta"]),
        ("attacked", ["gamma", "alpha", "beta"]),
        ("certified", ["alpha", "beta", "gamma"]),
        ("certified", ["beta", "alpha", "gamma"]),
    ]:
        page.locator(f".board th.{column} button").first.click()
        assert defenses(page) == [*first_board, "alpha", "delta"]


def test_filters_combine(visit):
    page = visit(tables(ROWS))
    for name, value, expected in [
        ("norm", "inf", "delta"),
        ("model", "linear", "beta"),
        ("status", "bracketed", "beta"),
    ]:
        page.select_option(f"[name={name}]", value)
        assert defenses(page) == [expected]
        page.select_option(f"[name={name}]", "")
    page.fill("[name=search]", "ALP")
    assert (defenses(page), page.text_content("output")) == (["alpha"], "1 row")
    page.select_option("[name=eps]", "all")
    assert defenses(page) == ["alpha", "alpha"]


def test_the_link_and_the_back_button_keep_the_view(visit):
    page = visit(tables(ROWS))

    def view():
        controls = page.evaluate("[...document.querySelectorAll('select, input')].map(e => [e.value, e.checked])")
        return page.inner_text("body"), controls

    views = [view()]
    for step in (
        lambda: page.click(".risk .summary a >> text=data"),
        lambda: page.check("[name=show][value=accuracy]"),
        lambda: page.click("th.time button"),
        lambda: page.click(".name >> text=beta"),
        lambda: page.get_by_label("Draw gamma").click(),
    ):
        step()
        assert view() not in views
        views.append(view())
    assert page.locator("td.certified").all_inner_texts()[0].startswith("85.0%")
    link = page.url
    for earlier in views[-2::-1]:
        page.go_back()
        assert view() == earlier
    page.goto("about:blank")
    page.goto(link)
    assert view() == views[-1]


def test_two_defenses_are_drawn_together_with_their_bands_and_the_floor(visit):
    # A point's nearest error is at its number / 200 for "near", and twice as far for "far", proved to half of that.
    near, far = ([scale * (i + 0.5) / 200 for i in range(200)] for scale in (1, 2))
    grid = {"radii": (0.25, 0.5), "separation": 0.1}
    page = visit(joined(scored("near", near, **grid), scored("far", near, far, **grid), scored("other", near, **grid)))
    page.get_by_label("Draw other").click()
    assert sorted(page.locator("figcaption li").all_inner_texts()) == ["far on mlp", "near on mlp", "the floor"]
    assert "no bound" not in page.inner_text("figcaption")
    # The axis runs to 50%, so heights are shares of the tallest.
    script = "shapes => shapes.map(shape => shape.getBBox().height)"
    (*lines,), (*bands,), (floor,) = (
        page.eval_on_selector_all(f".chart .{k}", script) for k in ("attacked", "band", "floor")
    )
    assert sorted(line / max(lines) for line in lines) == pytest.approx([0.5, 1], abs=0.01)
    assert (bands, floor) == (pytest.approx([max(lines)] * 2, abs=1), pytest.approx(max(lines) / 5, abs=1))


@pytest.mark.parametrize(
    ("width", "media"), [(390, "screen"), (1100, "screen"), (1200, "screen"), (1280, "screen"), (700, "print")]
)
def test_nothing_is_cut_off_and_a_name_stays_beside_its_score(visit, width, media):
    flags = "black-box-beats-white-box;unbounded-attack-fails"
    rows = [
        result(LONG, 20 + seed, 30, seed=seed, flags=flags, claimed=True, dataset=LONG, **CROWDED) for seed in (0, 9)
    ]
    page = visit(tables(rows), width)
    page.emulate_media(media=media)
    page.click(".name")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for name, score in (("td.defense", "td.certified"), (".risk td.who", ".risk td.score")):
        left, right = (page.locator(cell).bounding_box() for cell in (name, score))
        assert left["y"] == right["y"] and 0 <= left["x"] < right["x"] <= width - right["width"] and left["width"] > 70
        assert "claimed" in page.inner_text(score)
    assert page.locator(".flag:visible").count() == 2


def test_a_row_opens_and_terms_are_explained_in_place(visit):
    fields = {
        "chosen": "sigma=0.5",
        "grid": "0.1+0.25",
        "proof": "crown",
        "verifier": "auto:effort=10",
        "adversary": "pgd",
    }
    runs = [{"run": "r", "command": "sepbench run full --plugin 'my file.py' --out x"}]
    page = visit(tables([result("a:k=1", 4, 6, seed=seed, **fields) for seed in (0, 1)], runs=runs))
    page.click(".name")
    assert shlex.split(page.text_content(".command")) == shlex.split(
        "sepbench run --plugin 'my file.py' --dataset data --model mlp --defense a:k=1 --attack pgd "
        "--verifier auto:effort=10 --norm 2 --eps 0.1 --eps 0.25 --points 200 --seeds 2 --out runs/row"
    )
    assert all(told in page.inner_text(".details") for told in ("Seed 1: sigma=0.5", "crown", "1\t0.0%\t2.0%\t3.0%"))
    assert "is no bound" in page.inner_text("figcaption")
    page.click("th.certified .ask")
    assert "not proven correct" in page.inner_text("#meaning:popover-open")


def test_a_link_to_an_opened_row_shows_its_name_below_the_headings(visit):
    page = visit(tables([result(f"row{i:02}", i, i) for i in range(40)]), 390)
    page.locator(".name").nth(9).click()
    page.evaluate("history.scrollRestoration = 'manual'")
    page.reload()
    name = page.locator(".name").nth(9).bounding_box()
    bottom = page.evaluate("document.querySelector('.board th.certified').getBoundingClientRect().bottom")
    assert bottom <= name["y"] < 200


def test_names_stay_text(visit):
    page = visit(hostile_tables([*HOSTILE, "</script><!--"]))
    assert page.title() == "sepbench leaderboard"
    for name in HOSTILE:
        page.select_option("[name=dataset]", name)
        assert defenses(page) == [name]
    page.select_option("[name=dataset]", HOSTILE[0])
    page.click(".name")
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
