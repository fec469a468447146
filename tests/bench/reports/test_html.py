import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from sepbench.reports.site import write_leaderboard
from support.browser import chromium
from support.report_tables import HOSTILE, hostile_tables, joined, losing, result, scored, tables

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
    "query_single_us": 1234567.0,
    "replayed": 0.5,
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

    def visit(tables, width=1280, view="", **options):
        write_leaderboard(tables, tmp_path, plots=False, **options)
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto((tmp_path / "index.html").as_uri() + view)
        return tab

    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.emulate_media(media="screen")
    assert (errors, requests) == ([], {(tmp_path / "index.html").as_uri()})


def defenses(page):
    return page.locator(".name").all_text_contents()


def drawn(page):
    return page.locator("figcaption li").all_inner_texts()[:-1]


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
        lambda: page.get_by_label("Compare gamma").click(),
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
    for name in ("near", "far"):
        page.get_by_label(f"Compare {name}").click()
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
    ("width", "media"), [(390, "screen"), (760, "screen"), (960, "screen"), (1260, "screen"), (700, "print")]
)
def test_nothing_is_cut_off_and_a_name_stays_beside_its_score(visit, width, media):
    flags = "black-box-beats-white-box;unbounded-attack-fails"
    rows = [
        result(LONG, 20 + seed, 30, seed=seed, flags=flags, claimed=True, dataset=LONG, **CROWDED) for seed in (0, 9)
    ]
    page = visit(tables([*rows, result(LONG, 50, 50, dataset=LONG, params="a=1", **CROWDED)]), width)
    page.emulate_media(media=media)
    page.locator(".name").last.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for name, score in (("td.defense", "td.certified"), (".risk td.who", ".risk td.score")):
        left, right = (page.locator(cell).last.bounding_box() for cell in (name, score))
        assert left["y"] == right["y"] and 0 <= left["x"] < right["x"] <= width - right["width"] and left["width"] > 70
    assert "claimed" in page.locator("td.certified").last.inner_text()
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


def test_the_chart_is_downloaded_as_it_is_shown(visit):
    page = visit(tables(ROWS), view="#dataset=data&search=alpha or gamma&show=accuracy")
    files = {}
    for kind in ("svg", "png"):
        with page.expect_download() as download:
            page.get_by_role("button", name=kind.upper()).click()
        assert download.value.suggested_filename == f"data.l2.{kind}"
        files[kind] = download.value.path()
    texts = set(ElementTree.parse(files["svg"]).getroot().itertext())
    assert {"data: ℓ2, strong, 200 points", "alpha on mlp", "gamma on mlp", "robust accuracy (%)"} <= texts
    assert not any("beta" in text for text in texts)
    picture = Image.open(files["png"]).convert("RGB")
    assert picture.width > 1500 and (0x00, 0x72, 0xB2) in {colour for _, colour in picture.getcolors(1 << 20)}


def test_the_page_can_be_cited_and_its_links_lead_somewhere(visit, tmp_path):
    page = visit(tables(ROWS, runs=[{"run": "r", "version": "1.2.3"}]), view="#norm=inf", claims=True)
    citation = (Path(__file__).parents[3] / "CITATION.cff").read_text()
    bibtex = page.inner_text("#bibtex")
    assert all(value in bibtex for value in re.findall(r' *\b(?:title|url): "?(.*?)"?\n', citation))
    assert "version = {1.2.3}" in bibtex and bibtex.count("{") == bibtex.count("}")
    assert "Constructing a provably" in page.inner_text("a[href='https://arxiv.org/abs/1912.07561']")
    links = {link.get_attribute("href") for link in page.locator("nav a").all()}
    assert {"results.csv", "claims/README.md", "#rules", "#install", "#cite"} < links
    for link in links - {"claims/README.md"}:
        if link.startswith("#"):
            page.click(f"nav a[href='{link}']")
            assert -1 < page.locator(link).bounding_box()["y"] < 800 and defenses(page) == ["delta"]
        else:
            assert (tmp_path / link).is_file()


def crowd():
    """Twelve rows, of which the best at each ε is the worst at the other."""
    return tables(
        [
            result(f"d{i:02}", lost, lost, eps=eps, model="linear" if i % 3 == 1 else "mlp")
            for i in range(12)
            for eps, lost in ((0.5, 5 * i), (1.0, 80 - 5 * i))
        ]
    )


def test_the_chart_follows_the_filters_holds_each_winner_and_keeps_its_colours(visit):
    page, looks = visit(crowd()), {}
    for name, value, winner in (("eps", "0.5", "d00"), ("eps", "1", "d11"), ("model", "linear", "d10")):
        page.select_option(f"[name={name}]", value)
        names = [each.split()[0] for each in drawn(page)]
        assert winner == defenses(page)[0] and {winner} < set(names) <= set(defenses(page))
        lines = page.locator("figcaption polyline").all()
        for each, line in zip(names, lines, strict=True):
            look = line.get_attribute("stroke"), line.get_attribute("stroke-dasharray")
            assert looks.setdefault(each, look) == look
    assert len(set(looks.values())) == len(looks)


def test_two_rows_are_picked_side_by_side_and_filters_are_cleared(visit):
    page = visit(crowd(), view="#eps=0.5&status=exact")
    for name in ("d03", "d07"):
        page.fill("[name=search]", name)
        page.get_by_label(f"Compare {name}").click()
    assert drawn(page) == ["d03 on mlp", "d07 on linear"] and defenses(page) == ["d03", "d07"]
    assert "Certified risk ↓ at ε = 1 32.5% 22.5%" in " ".join(page.inner_text(".beside").split())
    page.click("#clear")
    assert len(defenses(page)) == 12 and len(drawn(page)) == 2
    assert page.eval_on_selector_all("form select, form input", "all => all.map(each => each.value).join('')") == ""
    page.click("text=Untick all")
    assert page.locator(".beside").count() == 0 and len(drawn(page)) == 4


@pytest.mark.parametrize("width", [390, 800, 1099, 1400])
def test_no_column_vanishes_on_a_narrow_screen(visit, width):
    page = visit(tables([result("a", 9, 9, query_us=12.0, query_single_us=84.0, risk=0.015)]), width)
    for key, text in {"clean": "1.5%", "ratio": "4.50", "time": "12.0", "single": "84.0", "model": "mlp"}.items():
        cell = page.locator(f"td.{key}")
        label = cell.evaluate("cell => getComputedStyle(cell, '::before').content")
        assert cell.is_visible() and cell.inner_text() == text
        assert page.locator(f"th.{key}").is_visible() or cell.get_attribute("data-label") in label
    assert page.locator(".risk .summary td[data-label=Floor]").is_visible()
    page.select_option("[name=sort]", "-single")
    assert "sort=-single" in page.url


def test_bold_and_a_rank_out_of_order_are_explained(visit):
    losses = {"best": range(20), "superset": range(30), "elsewhere": range(100, 131)}
    page = visit(joined(*(scored(name, losing(points)) for name, points in losses.items())))
    assert page.locator("td.rank").all_inner_texts() == ["1=", "2", "1="]
    said = page.inner_text(".ranks")
    assert "Bold marks a winner" in said and "superset on mlp ranks behind elsewhere on mlp, though" in said


def test_a_search_reads_descriptions_and_says_when_it_finds_nothing(visit):
    about = {"cube": "Partition smoothing on a grid.", "gaussian": "Randomized smoothing.", "other": "A model."}
    page = visit(tables([result(name, 5, 5, description=text) for name, text in about.items()]))
    for search, found in {
        "smoothing": "cube gaussian",
        "Partition": "cube",
        "grid smoothing, other": "cube other",
    }.items():
        page.fill("[name=search]", search)
        assert defenses(page) == found.split()
    page.fill("[name=search]", "nobody")
    assert "No row fits" in page.inner_text("#contests") and "nobody" in page.inner_text("#contests")
    page.click("#nothing button")
    assert len(defenses(page)) == 3


@pytest.mark.parametrize(
    ("eps", "told"), [("1.0", "ε = 1."), ("1/2", "ε = 0.5."), ("5e-1", "ε = 0.5."), ("7", "No table has ε = 7.")]
)
def test_a_link_opens_its_eps_however_it_is_spelt(visit, eps, told):
    text = visit(crowd(), view=f"#eps={eps}").locator("caption, #nothing").all_inner_texts()
    assert len(text) == 1 and text[0].startswith(told)


@pytest.mark.parametrize("width", [390, 1400])
def test_focus_stays_in_sight_and_help_on_the_screen(visit, width):
    page = visit(tables([result(f"row{i:02}", i, i, flags="black-box") for i in range(20)]), width)
    page.locator(".name").last.focus()
    page.evaluate("scrollBy(0, document.activeElement.getBoundingClientRect().top - 150)")
    seen = """() => {
        const focused = document.activeElement, { x, y, height } = focused.getBoundingClientRect();
        return [y + 1, y + height - 1].every((at) => document.elementFromPoint(x + 10, at) === focused) }"""
    for _ in range(12):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(seen)
    for term in (page.locator("th.certified .ask"), page.locator(".risk .term").first):
        term.evaluate("term => term.closest('table, p').scrollIntoView()")
        term.evaluate("term => scrollBy(0, term.getBoundingClientRect().bottom - innerHeight + 2)")
        term.click()
        box = page.locator("#meaning").bounding_box()
        assert 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= 800 - box["height"]
        page.keyboard.press("Escape")
    sides = "all => all.flatMap(each => [each.offsetWidth, each.offsetHeight]).filter(Boolean)"
    assert min(page.eval_on_selector_all("button, select, .tick input", sides)) >= 24
