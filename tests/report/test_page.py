import base64
import re
import shutil
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import BFI, HS

SCRIPTS = ["視覚", "立方体", "Ромбы", "فهم", "השלמת", "शब्दार्थ", "덧셈", "$x$", "<b>&"]
LONG = [f"{name}: {'how much do you agree with this, ' * 3}{'x' * 40}" for name in HS]
VIEWS = [(1200, "screen"), (700, "screen"), (360, "screen"), (680, "print")]  # A4 is the last
CLIPPED = """[...document.querySelectorAll("table, th, td, small, pre, img")].filter(
    e => e.getBoundingClientRect().right > document.documentElement.clientWidth + 1
      || e.scrollWidth > e.clientWidth + 1
).map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture
def page_of(run, tmp_path):
    def write(*arguments):
        code, _, err = run(*arguments, "--report", tmp_path / "page.html")
        assert code == 0, err
        return (tmp_path / "page.html").read_text("utf-8")

    return write


def labels_in_figures(page):
    images = map(base64.b64decode, re.findall(r"svg\+xml;base64,([^\"]+)", page))
    return {
        node.text for svg in images for node in ElementTree.fromstring(svg).iterfind(".//{*}text")
    }


def test_the_sections_of_a_model_in_groups(page_of, schools, three):
    page = page_of("fit", schools, "--model", three, "--group", "school")
    assert re.findall("<h2>(.*)</h2>", page) == [
        *("Verdict", "Data", "The number of factors", "Loadings", "Factor correlations"),
        *(
            "Variance explained",
            "Reliability",
            "Discriminant validity",
            "Fit",
            "Residuals and modification indices",
        ),
        *(
            "Invariance across the groups",
            "Latent means",
            "All parameters",
            "Identification",
            "To reproduce this",
        ),
    ]
    assert "Path diagram for group Pasteur" in page
    assert {"visual", "x9"} <= labels_in_figures(page)


def test_names_are_text_in_the_figures_and_escaped_in_the_tables(page_of, saved):
    page = page_of("fit", saved(HS.set_axis(SCRIPTS, axis=1), "<i>.csv"), "-k", 3)
    assert set(SCRIPTS) <= labels_in_figures(page)
    assert not re.search("<b>|<i>", page)


def test_loadings_are_sorted_and_the_main_ones_marked(page_of, saved):
    table = page_of("fit", saved(HS), "-k", 3).split("<h2>Loadings")[1].split("</table>")[0]
    names = re.findall(r'scope="row"[^>]*>(x\d)', table)
    assert [sorted(names[i : i + 3]) for i in (0, 3, 6)] == [
        ["x4", "x5", "x6"],
        ["x1", "x2", "x3"],
        ["x7", "x8", "x9"],
    ]
    marked = [float(value) for value in re.findall("<strong>(.*?)</strong>", table)]
    assert len(marked) == 9
    assert marked[:3] == sorted(marked[:3], reverse=True)


@pytest.mark.browser
def test_nothing_is_clipped_on_a_screen_a_phone_or_paper(page_of, saved, schools, three):
    answers = HS.apply(lambda scores: pd.qcut(scores, 4, labels=False))
    pages = [
        page_of("fit", saved(BFI), "-k", 10, "--rotation", "oblimin"),
        page_of("fit", schools, "--model", three, "--group", "school"),
        page_of("fit", saved(answers), "-k", 3),
        page_of("fit", saved(HS), "-k", 6),
        page_of("fit", saved(HS.set_axis(LONG, axis=1)), "-k", 3),
        page_of("compare", schools, "--model", three, "-k", "2-4", "--fast"),
    ]
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        tab = browser.new_page()
        for page in pages:
            tab.set_content(page)
            for width, media in VIEWS:
                tab.set_viewport_size({"width": width, "height": 800})
                tab.emulate_media(media=media)
                assert tab.evaluate(CLIPPED) == [], (width, media)
        tab.set_content(pages[0].replace("@container", "@unknown"))  # which must be noticed
        assert tab.evaluate(CLIPPED)
