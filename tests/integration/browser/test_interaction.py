"""Searching, navigating, printing and reading a large report, in Chromium."""

import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmextract.attack import Questions, run_audit, write_report
from lmextract.data import Sources
from lmextract.engine import Engine

FINDING_COUNT = 15_000
PAGE_SIZE = 40


@pytest.fixture(scope="module")
def report_url(audit_dataset, tmp_path_factory):
    """Return the report of a real audit with controls, whose findings are repeated up to `FINDING_COUNT`."""
    engine = Engine(audit_dataset.tuned, "cpu", "float32")
    questions = Questions(control=Sources(audit_dataset.directory / "held-out.jsonl"))
    audit = run_audit(
        engine, Sources(audit_dataset.directory / "chats.jsonl"), tmp_path_factory.mktemp("large"), questions
    )
    table = audit.table()
    pq.write_table(pa.concat_tables([table] * (FINDING_COUNT // len(table) + 1))[:FINDING_COUNT], audit.main_table_path)
    return write_report(audit.path).as_uri()


@pytest.fixture
def page(blank_page, report_url):
    blank_page.goto(report_url)
    return blank_page


def get_match_count(page):
    return int(page.inner_text("#count").split()[0].replace(",", ""))


def is_below_toolbar(page, selector):
    """Return whether the top of the first element that matches `selector` is on screen and not under the toolbar."""
    top = page.locator(selector).first.bounding_box()["y"]
    toolbar = page.locator("#toolbar").bounding_box()
    return toolbar["y"] + toolbar["height"] - 1 <= top < page.viewport_size["height"]


def wait_for_next_frames(page):
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def scroll_to_entry(page, index):
    """Render more pages until the entry at `index` exists, scroll it into view, and return its locator."""
    article = page.locator("article").nth(index)
    page.keyboard.press("End")
    article.wait_for()
    page.evaluate("new Promise(resolve => setTimeout(resolve, 300))")  # Smooth scrolling must end first.
    article.evaluate("article => article.scrollIntoView({block: 'center'})")
    wait_for_next_frames(page)
    return article


def test_list_renders_one_page_at_a_time(page):
    assert get_match_count(page) == FINDING_COUNT
    assert page.locator("article").count() == PAGE_SIZE
    page.keyboard.press("End")
    page.locator("article").nth(2 * PAGE_SIZE - 1).wait_for()
    assert page.locator("article").count() < 10 * PAGE_SIZE


def test_link_opens_on_any_finding(blank_page, report_url):
    blank_page.goto(f"{report_url}#14000")
    assert is_below_toolbar(blank_page, "[id='14000']")
    assert blank_page.locator("article").count() <= 2 * PAGE_SIZE
    blank_page.click("#earlier")
    assert blank_page.locator("article").first.get_attribute("id") == "13960"


def test_search_finds_entry_by_id(page):
    page.fill("#search", "#14999")
    assert page.locator("article").get_attribute("id") == "14999"


def test_search_ignores_notes(page):
    for query in ("log-prob", "greedy", "leaked secret", "ASSISTANT  sorry about ("):
        page.fill("#search", query)
        assert get_match_count(page) == 0


def test_search_highlights_matches_across_lines(page):
    for query, expected in {"log": "log", "ASSISTANT  sorry about": "assistant↵Sorry about"}.items():
        page.fill("#search", query)
        assert 0 < get_match_count(page) < FINDING_COUNT
        assert "".join(page.locator("article").first.locator("mark").all_text_contents()) == expected


def test_back_restores_filter_and_search(page):
    page.select_option("#filter", "passage")
    page.fill("#search", "refunded")
    match_count = get_match_count(page)
    for navigate_away in (lambda: page.goto("about:blank"), page.get_by_text("show in document").first.click):
        navigate_away()
        page.go_back()
        page.wait_for_function("document.getElementById('filter')?.value === 'passage'")
        assert page.input_value("#search") == "refunded"
        assert get_match_count(page) == match_count
        assert set(page.locator("article b").all_inner_texts()) == {"passage"}


def test_back_restores_scroll_position(page):
    article = scroll_to_entry(page, 50)
    top = article.bounding_box()["y"]
    article.get_by_text("show in document").click()
    assert page.input_value("#filter") == "documents"
    page.go_back()
    page.wait_for_function("document.getElementById('filter').value !== 'documents'")
    assert article.bounding_box()["y"] == pytest.approx(top, abs=2)


def test_link_of_entry_to_itself_keeps_filter_and_position(page):
    page.select_option("#filter", "passage")
    article = scroll_to_entry(page, 70)
    top = article.bounding_box()["y"]
    article.locator("a.label").click()
    assert page.url.endswith(f"#{article.get_attribute('id')}")
    assert page.input_value("#filter") == "passage"
    assert article.bounding_box()["y"] == pytest.approx(top, abs=2)


def test_filter_change_scrolls_to_first_match(page):
    page.locator("article").nth(30).scroll_into_view_if_needed()
    page.select_option("#filter", "passage")
    assert is_below_toolbar(page, "article")


def test_keyboard_reaches_show_more_and_continues_from_there(page):
    page.locator("article a").last.evaluate("link => link.focus({preventScroll: true})")
    page.keyboard.press("Tab")
    wait_for_next_frames(page)
    assert page.evaluate("document.activeElement.id") == "more"
    assert is_below_toolbar(page, "#more")
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.id") == "41"


def test_shift_tab_keeps_focus_below_toolbar(page):
    page.locator("article a").nth(50).focus()
    for _ in range(25):
        page.keyboard.press("Shift+Tab")
        assert is_below_toolbar(page, ":focus")


def test_printing_renders_all_matches_and_restores_list(page):
    page.fill("#search", page.locator("article .text:not(.prompt)").first.text_content().strip())
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("article").count() == get_match_count(page) > 2 * PAGE_SIZE
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("article").count() <= 2 * PAGE_SIZE


def test_printing_says_when_list_is_truncated(page):
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert "only the first 2,000 are printed" in page.text_content("#count")
    assert page.locator("article").count() == 2000


@pytest.mark.parametrize("width", [360, 1280])
def test_chart_labels_are_inside_chart_and_legible(blank_page, report_url, width):
    blank_page.set_viewport_size({"width": width, "height": 800})
    blank_page.goto(report_url)
    chart = blank_page.locator("#chart").bounding_box()
    for label in blank_page.locator("#chart text").all():
        box = label.bounding_box()
        assert chart["x"] - 1 <= box["x"] <= chart["x"] + chart["width"] - box["width"]
        assert box["height"] >= 12
    assert blank_page.evaluate("document.documentElement.scrollWidth") <= width


def test_roc_chart_uses_percentages_and_names_coinciding_curves(page):
    tick_labels = [text for text in page.locator("#chart text").all_text_contents() if text[0].isdigit()]
    assert all(label.endswith("%") for label in tick_labels)
    assert "curves coincide" in page.inner_text(".coinciding")


def get_color(element, property_name):
    """Return the computed color `property_name` of `element` as [red, green, blue, alpha]."""
    color = element.evaluate(f"element => getComputedStyle(element).{property_name}")
    return [*map(float, re.findall(r"[\d.]+", color)), 1][:4]


def compute_luminance(rgb):
    """Return the WCAG relative luminance of an sRGB color with channels from 0 to 255."""
    linear = [value / 255 / 12.92 if value < 10.4 else ((value / 255 + 0.055) / 1.055) ** 2.4 for value in rgb]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_legends_meet_wcag_contrast(page, color_scheme):
    page.emulate_media(color_scheme=color_scheme)
    page_color = get_color(page.locator("body"), "backgroundColor")
    for element in page.locator("#legend span, .key, #verdict h2").all():
        *shade, alpha = get_color(element, "backgroundColor")
        background = [alpha * top + (1 - alpha) * bottom for top, bottom in zip(shade, page_color, strict=False)]
        darker, lighter = sorted([compute_luminance(background), compute_luminance(get_color(element, "color")[:3])])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5
