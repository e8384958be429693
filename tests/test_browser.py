"""The pages, in headless Chromium. Screenshots go to build/screenshots."""

import os
import shutil
from pathlib import Path

import onnx
import pytest
from conversions import convert, network
from helpers import DEMO, ROOT, save
from mutations import mutate
from synth import write_model
from test_recompute import training_step

pytestmark = pytest.mark.browser
HOSTILE = '</script><script>window.hacked=1</script><img src=x onerror="window.hacked=1"><b>'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = map(
        shutil.which, [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    )
    path = next(filter(None, found), None)
    assert path, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, cli, request):
    """Run a command with --html, and open the page offline. It must not fail or ask for a file."""
    page = browser.new_context(offline=True, viewport={"width": 1150, "height": 800}).new_page()
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda asked: asked.url.endswith("page.html") or trouble.append(asked.url))

    def show(*command, code=0):
        assert cli(*command, "--html", "page.html").code == code
        page.goto(Path("page.html").absolute().as_uri())
        page.wait_for_selector("body[data-ready]")
        page.screenshot(
            path=ROOT / "build" / "screenshots" / f"{request.node.name}.png", full_page=True
        )
        return page

    yield show
    assert not trouble


def charts(page):
    return [chart.get_attribute("id") for chart in page.locator(".js-plotly-plot").all()]


def under_the_pointer(page):
    page.locator("#timeline .nsewdrag").hover(force=True)
    page.wait_for_selector("#timeline .hovertext")
    return page.locator("#timeline .hoverlayer").text_content()


def test_topo(open_page):
    page = open_page("topo", DEMO, "--mem-efficient")
    assert charts(page) == ["timeline", "modules"]
    assert sorted(page.locator("#timeline .legendtext").all_text_contents()) == ["after", "before"]
    assert "64 KiB  /encoder/layer.0/mlp/up/MatMul_out" in under_the_pointer(page)


def test_split(open_page):
    page = open_page(
        "split",
        DEMO,
        "--tags",
        "embed,encoder,head,debug",
        "--control-edge",
        "/head/debug/Relu",
        "/head/MatMul",
    )
    assert "8 KiB" in page.locator("#parts").text_content()
    styles = [
        line.get_attribute("style") for line in page.locator("#parts .scatterlayer .js-line").all()
    ]
    assert sum("dasharray" in style for style in styles) == 1 < len(styles)


def test_recompute(open_page):
    assert charts(open_page("recompute", training_step())) == ["timeline", "curve"]


def test_bisect(open_page):
    page = open_page("bisect", DEMO, save(mutate(onnx.load(DEMO), "scale", 0).model), code=1)
    assert charts(page) == ["errors"] and page.locator("#errors .point").count() > 5


def test_bisect_draws_nan_apart_and_first(open_page):
    text = """g (float[64] x) => (float[64] y, float[64] z) {
        ["/a/n"] y = Sin(x)  ["/b/n"] z = Abs(x) }"""
    other = save(text.replace("Sin", "Tanh").replace("Abs", "Sqrt"), "b.onnx")
    page = open_page("bisect", save(text), other, code=1)
    labels = page.locator("#errors .bartext").all()
    assert labels[0].text_content() == "NaN or no result"
    assert labels[0].bounding_box()["y"] < labels[1].bounding_box()["y"]
    assert page.locator("#errors .xtitle").text_content() == "relative error"


def test_bisect_ranks_a_conversion(open_page):
    source = save(network())
    page = open_page("bisect", source, save(convert(source, "qdq"), "b.onnx"), code=1)
    assert page.locator("#errors .point").count() > 4
    assert "share" in page.locator("#errors .xtitle").text_content()


def test_names_stay_text(open_page):
    model = onnx.load(DEMO)
    for node in model.graph.node:
        node.name = node.name.replace("encoder", "<script>") + HOSTILE.replace("/", "\\") * (
            node.op_type == "Erf"
        )
    model.graph.node[-1].name = HOSTILE
    model.graph.node[-1].output[0] = model.graph.output[-1].name = HOSTILE
    page = open_page("inspect", save(model))
    assert "/<script>/layer" in under_the_pointer(page)
    assert "<script>" in page.locator("#modules").text_content()
    assert (
        page.evaluate("window.hacked") is None
        and page.locator("main img, main script").count() == 0
    )


def test_a_page_does_not_grow_with_the_model(open_page):
    write_model(Path("large.onnx"), layers=1600)
    page = open_page("inspect", "large.onnx", "--no-run")
    assert page.evaluate("data.timelines['as it runs'].steps.length") <= 2000
    assert (
        page.evaluate("data.modules.length") == 500
        and "largest of 1600" in page.locator("main").text_content()
    )
