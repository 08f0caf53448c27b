"""The report's page in a real browser, and its pictures through real Graphviz."""

import base64
import shutil
import xml.etree.ElementTree as ET

import graphviz
import pytest
import torch
from playwright.sync_api import sync_playwright

from harness.judges.sides import our_prepare
from harness.models.graphs import Builder, annotate_all, annotate_sharing, aten
from torchao_pt2e_fix import explain

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
MARKUP = ['"><img src=x onerror="window.ran=1">', "</script><b>&amp;", 'a\\N\\l" -> z; {x}\\']


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=[f"--disable-{feature}" for feature in quiet]
        )


def report_with(text="block"):
    b = Builder()
    x, y = b.input("wide"), b.input("narrow")
    cat = annotate_sharing(b.call(aten.cat.default, [x, y], name="cat"))
    relu = annotate_all(b.call(aten.relu.default, y, name="relu"))
    for node in (cat, relu):
        node.meta["nn_module_stack"] = {"key": (text, "Block")}
        node.meta["stack_trace"] = f'File "model.py", line 7, in forward\n    {text}\n'
    ramp = torch.linspace(-1, 1, 8)
    return explain(our_prepare(b.finish(cat, relu), {}, False), inputs=[(ramp * 16, ramp)])


def open_page(browser, html):
    page, requests = browser.new_page(offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: requests.append(str(error)))
    page.set_content(html)
    assert [url for url in requests if not url.startswith("data:")] == []
    return page


@needs_dot
def test_the_page_shows_findings_bars_and_pictures_and_filters(browser):
    page = open_page(browser, report_with().to_html())
    assert "dB, on 1 input in 1 batch" in page.locator("h1").inner_text()
    assert "rounding" in page.locator("#noise tr").nth(1).inner_text()
    assert "precision-loss" in page.locator(".finding").inner_text()
    assert not page.locator("img").first.is_visible()  # The drawings must not crowd out the answer.
    page.click("#sharing > summary")
    assert page.locator("img").first.evaluate("img => img.naturalWidth") > 100
    own, group = (page.locator(f".bar .{part}").first.bounding_box() for part in ("own", "group"))
    assert group["width"] / own["width"] == pytest.approx(16, rel=0.05)
    rows = page.locator("#groups > tbody > tr:visible")
    for words, count in [("", 2), ("NARROW", 1), ("relu int8", 2), ("nothing", 0)]:
        page.fill("#filter", words)
        assert rows.count() == count


@pytest.mark.parametrize("text", MARKUP)
def test_users_text_stays_text_in_the_page_and_the_notebook(browser, text):
    report = report_with(text)
    notebook = open_page(browser, report._repr_html_())
    for frame in (open_page(browser, report.to_html()).main_frame, notebook.frames[1]):
        assert frame.locator(".finding .line").inner_text() == text
        assert f"in {text} at model.py:7" in frame.locator(".finding").inner_text()
        assert f"in {text} at model.py:7" in frame.locator("#noise").text_content()
        assert frame.locator("script").count() == 1
        assert frame.evaluate("window.ran") is None


@needs_dot
@pytest.mark.parametrize("text", MARKUP)
def test_users_text_stays_text_in_the_picture(text):
    report = report_with(text)
    svg = ET.fromstring(graphviz.pipe("dot", "svg", report.to_dot(report.groups[0]).encode()))
    shown = [element.text.strip() for element in svg.findall(".//{*}text")]
    assert shown.count(text) == 4
    assert "(wide, cat) (owner)" in shown
    assert (shown.count("explicit"), shown.count("implicit")) == (2, 1)
    assert len(svg.findall(".//{*}path[@stroke-dasharray]")) == 1
    assert base64.b64encode(b"<svg w").decode() in report.to_html()


def test_without_graphviz_the_page_says_how_to_get_pictures(browser, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    page = open_page(browser, report_with().to_html())
    assert "install Graphviz" in page.locator(".notice").text_content()
    assert (page.locator("img").count(), page.locator("#groups > tbody > tr").count()) == (0, 2)


@pytest.mark.parametrize("text", MARKUP)
def test_the_sums_and_the_picture_by_layer(browser, text):
    b = Builder()
    node = b.input()
    for at in range(3):
        node = annotate_all(b.call(aten.sin.default, node))
        node.meta["nn_module_stack"] = {"key": (f"{text}.{at}.act", "Block")}
    report = explain(our_prepare(b.finish(node), {}, False), inputs=[torch.linspace(-9, 9, 99)])
    page = open_page(browser, report.to_html())
    assert f"sin in {text}.*.act" in page.locator("#kinds").inner_text()
    assert f"{text}.0" in page.locator("#modules").inner_text()
    heights = [x.bounding_box()["height"] for x in page.locator("#layers i").all()]
    shares = sorted(report.noise_by_module(), key=lambda share: share.name)
    assert heights == pytest.approx([110 * x.share / shares[0].share for x in shares], abs=1.5)
    assert page.evaluate("window.ran") is None
