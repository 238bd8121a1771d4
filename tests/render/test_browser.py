"""The page in headless Chromium, used as a reader uses it."""

import dataclasses
import math
import shutil
from dataclasses import replace

import pytest

from samples import COMPARISON, FINDING, HEADROOM, REPORT, SCAN
from tensorsan._render.html import html_page
from tensorsan._report import Report, StoredTensor
from tensorsan.status import Explanation

pytestmark = pytest.mark.chromium

QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
MARKUP = "</script></title></iframe>\"'><script>window.ran = 1</script><img src=x onerror=window.ran=1><!--{{ 7 * 7 }}"
CRASH = Report(program_status=1, statuses=(Explanation("cuda", "cudaErrorAssert", 710, meaning="An assert failed."),))
KINDS = {"trace": REPORT, "scan": SCAN, "headroom": HEADROOM, "compare": COMPARISON, "crash": CRASH}


@pytest.fixture(scope="module")
def tab():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = [f"--{flag}" for flag in QUIET.split()]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a report's page from a file. Any other request, error or breach of its policy fails the test."""
    path = tmp_path / "report.html"
    events = []

    def note(event):
        if getattr(event, "url", None) != path.as_uri():
            events.append(event)

    def visit(report, *, width=1200, scheme="light", draw=html_page):
        path.write_text(draw(report), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(path.as_uri())
        return tab

    for name in ("request", "console", "pageerror"):
        tab.on(name, note)
    yield visit
    for name in ("request", "console", "pageerror"):
        tab.remove_listener(name, note)
    assert events == []


def cells(page, section, title):
    at = page.locator(f"#{section} th").all_text_contents().index(title)
    return page.locator(f"#{section} td:nth-child({at + 1})").all_text_contents()


def sort(page, section, title):
    page.click(f"#{section} th button:text-is('{title}')")


def point_at(page, area, across, down):
    """The lines of the tip that shows at those shares of a chart's width and height."""
    box = page.locator(area).bounding_box()
    page.hover(area, position={"x": box["width"] * across, "y": box["height"] * down})
    return page.inner_text("#tip").splitlines()


def brightness(page):
    colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
    return sum(map(int, colour[4:-1].split(","))) / 3


def with_text(value, text):
    """`value` with `text` at the end of every string in it."""
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: with_text(field, text) for name, field in vars(value).items()})
    if isinstance(value, tuple):
        return tuple(with_text(item, text) for item in value)
    return value + text if isinstance(value, str) else value


def test_finding_its_source_and_its_fix_are_on_the_first_screen(visit):
    page = visit(REPORT)
    assert page.inner_text("h1") == "NaN in the loss, born as Inf in block.6.wo"
    assert page.locator(".finding > .frames code").all_inner_texts() == [frame.source for frame in FINDING.stack[1:3]]
    assert page.get_by_text(FINDING.fix).bounding_box()["y"] < 600
    assert page.locator(".chain b").all_inner_texts() == ["Inf is born", "Inf * 0 = NaN", "NaN in the loss"]
    assert page.inner_text(".chain .passed") == "40 ops pass it on"


def test_charts_draw_each_value_where_its_tip_says(visit):
    page = visit(REPORT)
    assert point_at(page, ".heat .area", 0.5, 0.25) == ["9,000", "block.6.wo", "step 2"]
    assert point_at(page, ".heat .area", 0.1, 0.75) == ["not counted", "block.7.norm", "step 1"]
    assert point_at(page, ".damage .area", 0.1, 0.25) == [
        "2.34% not finite",
        "[0, :]",
        "index 0 to 127 of the last axis",
    ]
    for shape, area, expected in [(".heat path.inf", ".heat .area", 2 / 3), (".damage path", ".damage .area", 0)]:
        cell, whole = page.locator(shape).bounding_box(), page.locator(area).bounding_box()
        assert (cell["x"] - whole["x"]) / whole["width"] == pytest.approx(expected, abs=0.01)
        assert (cell["y"], cell["height"]) == pytest.approx((whole["y"], whole["height"] / 2), abs=1)
    first, second, third = (dot.bounding_box()["y"] for dot in page.locator(".growth circle").all())
    assert first > second > third


def test_headroom_is_drawn_against_the_limit(visit):
    page = visit(HEADROOM)
    tops = {tone: page.locator(f".profile path.{tone}").bounding_box()["y"] for tone in ("inf", "near", "fine")}
    assert tops["inf"] < page.locator(".limit").bounding_box()["y"] < tops["near"] < tops["fine"]
    assert page.inner_text(".legend .dashed") == "float16 ends at 65,504"
    assert cells(page, "layers", "Name") == ["block.0.norm", "block.0.wo", "embed", "mask"]
    assert cells(page, "layers", "Headroom") == ["none", "1.64x", "5,459x", "none"]
    assert cells(page, "keep", "Name") == ["block.0.wo", "block.0.norm"]


def test_table_sorts_by_value_and_not_by_spelling(visit):
    page = visit(SCAN)
    assert cells(page, "tensors", "NaN") == ["3", "0", "0", "0"]
    sort(page, "tensors", "Largest")
    assert cells(page, "tensors", "Largest") == ["300", "40", "7.5", "0.5"]
    sort(page, "tensors", "Largest")
    assert cells(page, "tensors", "Largest") == ["0.5", "7.5", "40", "300"]
    sort(page, "tensors", "Tensor")
    assert cells(page, "tensors", "Tensor") == ["layer.2.w", "layer.2.w", "layer.10.w", "layer.10.w"]


def test_any_of_100_000_rows_can_be_reached(visit):
    rows = [StoredTensor("m.npz", f"w{n}", "float32", (1,), 1, max_abs=float(n * 7 % 1000)) for n in range(100_000)]
    rows[70_000] = replace(rows[70_000], max_abs=5e6)
    rows[90_000] = replace(rows[90_000], nan=1, finite=False)
    page = visit(Report(tensors=tuple(rows)))
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    assert cells(page, "tensors", "Tensor")[:2] == ["w90000", "w0"]
    assert point_at(page, ".profile .area", 0.9016, 0.5) == ["NaN", "w90000"]
    page.click("#tensors .on")
    assert (cells(page, "tensors", "Tensor")[0], page.inner_text("output")) == ("w14", "16 to 30 of 100,000")
    sort(page, "tensors", "Largest")
    assert cells(page, "tensors", "Tensor")[0] == "w70000"
    page.fill("#tensors input", "FLOAT w9999")
    assert sorted(cells(page, "tensors", "Tensor")) == ["w9999", *(f"w9999{n}" for n in range(10))]
    assert page.is_disabled("#tensors .on")
    page.fill("#tensors input", "absent")
    assert (cells(page, "tensors", "Tensor"), page.inner_text("output")) == ([], "No match")


@pytest.mark.parametrize("kind", KINDS)
def test_name_like_a_script_tag_stays_text(visit, kind):
    report = with_text(KINDS[kind], MARKUP)
    page = visit(report)
    page.evaluate("document.querySelectorAll('th').forEach((header) => header.click())")
    assert MARKUP in page.inner_text("main")
    for section in page.locator(".listing tbody").all():
        assert "<img src=x onerror=window.ran=1>" in section.inner_text()
    if report.magnitudes:
        assert point_at(page, ".heat .area", 0.5, 0.25)[1] == "block.6.wo" + MARKUP
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert page.locator("script:not([type])").count() == 1


@pytest.mark.parametrize("kind", KINDS)
def test_long_names_do_not_widen_a_narrow_page(visit, kind):
    page = visit(with_text(KINDS[kind], "_long" * 30), width=360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_light_and_dark_follow_the_system_and_the_button(visit):
    assert brightness(visit(REPORT)) > 200
    page = visit(REPORT, scheme="dark")
    assert brightness(page) < 50
    page.click("#theme")
    assert brightness(page) > 200


def test_page_reads_without_scripts(tab):
    with tab.context.browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.set_content(html_page(SCAN))
        assert page.inner_text(".finding h2") == "NaN in layer.2.w, stored in run/step-20/model.safetensors"
        assert page.inner_text(".callout:has-text('Resume from') code") == "run/step-10"
        assert page.is_visible(".heat path.nan")
        assert cells(page, "tensors", "Largest") == ["7.5", "0.5", "300", "40"]


def test_later_findings_fold_out(visit):
    page = visit(Report(findings=(FINDING, replace(FINDING, fix="Another fix."))))
    assert page.get_by_text("Another fix.").is_hidden()
    page.click("#finding-2 h2")
    assert page.get_by_text("Another fix.").is_visible()


def test_in_a_notebook_the_page_keeps_to_its_frame_and_fills_it(visit):
    report = with_text(replace(REPORT, magnitudes=(replace(REPORT.magnitudes[0], values=((math.nan,),)),)), MARKUP)
    page = visit(report, draw=lambda report: f"<!doctype html><h1>Notes</h1>{report._repr_html_()}")
    assert MARKUP in page.frame_locator("iframe").locator("h1").inner_text()
    page.wait_for_function("frames[0].document.documentElement.scrollHeight === frames[0].innerHeight")
    assert page.evaluate("[window.ran, frames[0].ran, getComputedStyle(document.body).margin]") == [None, None, "8px"]
    assert page.is_hidden("pre")
    page.evaluate("document.querySelector('iframe').remove()")
    assert page.is_visible("pre")
    assert MARKUP in page.inner_text("pre")
