"""The built site, in Chromium. `python dev.py site` builds it and then runs these."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from saved_notebooks import ROOT

pytestmark = pytest.mark.browser
PHONE, DESKTOP = {"width": 375, "height": 740}, {"width": 1440, "height": 900}
SITE = ROOT / "_docs"


@pytest.fixture(scope="module")
def visit():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH.")
    # From the folder above, as GitHub Pages serves a project's site from a subfolder.
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=ROOT))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_default_timeout(15_000)
        page.route(lambda url: "//127.0.0.1:" not in url, lambda route: route.abort())

        def go(address, size=DESKTOP):
            page.set_viewport_size(size)
            page.goto(f"http://127.0.0.1:{server.server_port}/_docs/{address}")
            return page

        yield go
    server.shutdown()


def test_the_first_screen_says_why_shows_a_result_and_leads_to_lesson_0(visit):
    main = visit("index.html").locator("main")
    for part in (
        main.get_by_text("Fine-tuning fails silently"),
        main.get_by_role("link", name="Start with lesson 0"),
        main.locator("pre", has_text="ft.train("),
        main.get_by_alt_text("best baseline"),
    ):
        box = part.bounding_box()
        assert 0 < box["y"] < box["y"] + box["height"] < DESKTOP["height"]


@pytest.mark.parametrize(
    ("words", "address"),
    [
        ("resume a run", "guides/runs.html"),
        ("lora rank", "lessons/qlora_translation.html"),
        ("serve with Ollama", "guides/export.html"),
        ("few-shot", "guides/scoring.html"),
        ("baseline", "guides/scoring.html"),
        ("early stopping", "guides/scoring.html"),
        ("vLLM", "guides/export.html"),
        ("OOM", "guides/troubleshooting.html"),
        ("translation.train", "api/recipes/translation.html"),
    ],
)
def test_a_search_has_the_right_page_among_its_first_three(visit, words, address):
    page = visit("lessons/router.html")
    page.locator("pagefind-modal-trigger button").click()
    page.locator("pagefind-modal input").fill(words)
    page.locator(f'.pf-result:nth-child(-n+3) a.pf-result-link[href^="/_docs/{address}"]').wait_for()


MISFITS = """() => [
    ...[...document.querySelectorAll("main td")].filter(cell => cell.getBoundingClientRect().right > innerWidth),
    ...[...document.querySelectorAll("main img")].filter(image => !image.alt),
    ...[...document.querySelectorAll(".cell-output img")].filter(image => image.width < 0.9 * image.naturalWidth),
    ...(document.documentElement.scrollWidth > innerWidth ? [document.documentElement] : []),
].map(each => each.outerHTML.slice(0, 100))"""


def test_on_a_phone_every_cell_is_in_view_and_every_figure_readable(visit):
    pages = [path.relative_to(SITE).as_posix() for path in SITE.glob("[lg]*/*.html")]
    misfits = {page: visit(page, PHONE).evaluate(MISFITS) for page in ["index.html", *pages]}
    assert len(pages) > 20 and {page: found for page, found in misfits.items() if found} == {}


def test_on_a_laptop_no_table_hides_a_column(visit):
    cut = "() => [...document.querySelectorAll('main table')].filter(t => t.scrollWidth > t.clientWidth + 1).length"
    pages = [path.relative_to(SITE).as_posix() for path in SITE.glob("[lg]*/*.html")]
    assert [page for page in pages if visit(page, {"width": 1280, "height": 800}).evaluate(cut)] == []


def test_the_sidebar_opens_from_the_keyboard(visit):
    sidebar = visit("index.html").locator("#quarto-sidebar")
    sidebar.get_by_role("button", name="Electives").press("Enter")
    sidebar.get_by_role("link", name="Lesson 7").wait_for()


def test_a_linked_heading_lands_below_the_navbar(visit):
    page = visit("guides/runs.html#the-folder")
    page.wait_for_function("scrollY > 500")
    navbar = page.locator("#quarto-header").bounding_box()
    assert page.locator("#the-folder h2").bounding_box()["y"] >= navbar["height"]
