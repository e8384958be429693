"""The pages, in headless Chromium. Screenshots go to build/screenshots."""

import os
import shlex
import shutil
from pathlib import Path

import onnx
import pytest
from conversions import convert, network
from helpers import DEMO, ROOT, save
from mutations import mutate
from test_recompute import training_step

import graphcut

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


WIDE, NARROW = 1150, 400
#: The texts that reach past the edge of the window.
CUT_OFF = """() => [...document.querySelectorAll("main :is(td, th, p, h1, code, .part, svg text)")]
    .map((e) => [e.textContent, e.getBoundingClientRect()])
    .filter(([, box]) => box.width && (box.left < 0 || box.right > innerWidth))
    .map(([text]) => text)"""

#: The charts' labels that are too small to read or overlap, and figures or flags on two lines.
UNREADABLE = """() => {
    const labels = [...document.querySelectorAll("main svg text")]
        .map((e) => [e.textContent, e.getBoundingClientRect()])
        .filter(([text, box]) => text && box.width > 1);
    const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
    return [
        ...labels.filter(([, a]) => a.height < 9 || labels.some(([, b]) => a !== b && overlap(a, b))),
        ...[...document.querySelectorAll(".whole")]
            .filter((e) => e.getClientRects().length > 1).map((e) => [e.textContent]),
    ].map(([text]) => text);
}"""


@pytest.fixture
def pages(browser, cli, request):
    """Run a command with --html, and open the page offline at both widths.

    It must not fail, ask for a file or reach past the window.
    """
    touch = "touch" in request.node.name
    context, trouble = browser.new_context(offline=True, has_touch=touch), []
    page = context.new_page()
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda asked: asked.url.endswith("page.html") or trouble.append(asked.url))

    def show(*command, code=0):
        words = [*map(str, command), "--html", "page.html"]
        ran = cli(*words)
        assert ran.code == code
        for width in (WIDE, NARROW):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(Path("page.html").absolute().as_uri())
            page.wait_for_selector("body[data-ready]")
            name = f"{request.node.name}.{command[0]}.{width}.png"
            page.screenshot(path=ROOT / "build" / "screenshots" / name, full_page=True)
            assert text(page, "header code") == shlex.join(["graphcut", *words])
            assert page.locator("header .warning").count() == ran.err.count("warning: ")
            assert page.evaluate(UNREADABLE) == []
            yield page
            assert page.evaluate(CUT_OFF) == []

    yield show
    context.close()
    assert not trouble


def text(page, selector):
    return page.locator(selector).first.text_content()


def charts(page):
    return [chart.get_attribute("id") for chart in page.locator(".js-plotly-plot, #parts").all()]


def rows(page, title):
    found = page.locator(
        "section", has=page.get_by_role("heading", name=title, exact=True)
    ).locator("tbody tr")
    return found.evaluate_all("(rows) => rows.map((r) => [...r.cells].map((c) => c.textContent))")


def under_the_pointer(page):
    page.locator("#timeline .nsewdrag").hover(force=True)
    page.wait_for_function(
        "!document.querySelector('.readout').textContent.includes('at the peak')"
    )
    return text(page, ".readout")


def assert_peaks_agree(page):
    """The chart and the table give the same two measured figures."""
    marked = page.locator("#timeline .annotation-text").all_text_contents()
    before, after = (label.removeprefix("peak ") for label in marked)
    figures = [row[:3] for row in rows(page, "Before and after")]
    assert ["peak of activations, measured", before, after] in figures


def test_inspect(pages, cli):
    for page in pages("inspect", DEMO, "--dim", "batch=3"):
        assert charts(page) == ["timeline", "modules"]
        assert "batch=3, sequence=64 (assumed)" in text(page, "#sizes")
        assert text(page, "#timeline .annotation-text") == f"peak {text(page, '.readout b')}"
        assert "of private memory" in text(page, "h1")
        assert "leaves out inputs and weights" in text(page, "main")
        page.locator("#modules text.slicetext", has_text="layer.2 · 19.1 KiB").click(force=True)
        command = f"graphcut split {DEMO} --tag encoder_layer_2=encoder.layer.2"
        assert text(page, "#tag code") == command
        page.locator("#modules").hover(position={"x": 30, "y": 300})
        assert text(page, "#tag p").startswith("encoder.layer.2: ")
    assert "3 parts" in cli(*shlex.split(command)[1:], "--no-validate").out


def place_of(page, share):
    page.locator("#timeline").scroll_into_view_if_needed()
    area = page.locator("#timeline .nsewdrag").bounding_box()
    return area["x"] + area["width"] * share, area["y"] + area["height"] / 2


def test_pointing_reports_the_step_under_the_pointer(pages):
    for page in pages("inspect", DEMO, "--no-run"):
        nodes = page.evaluate("data.sections[1].blocks[1].data.lines[0].nodes")
        for step in (0, 20, len(nodes) - 1):
            for within in (0.3, 0.7):
                page.mouse.move(*place_of(page, (step + within) / len(nodes)))
                assert text(page, ".readout p").endswith(f"in {nodes[step]}")
        page.locator("#timeline").press("ArrowLeft")
        assert text(page, ".readout p").endswith(f"in {nodes[-2]}")


def test_tags_by_keyboard_and_from_the_table(pages):
    for page in pages("inspect", DEMO, "--no-run"):
        page.locator("select").press("ArrowDown")
        assert text(page, "#tag code").endswith("--tag embed=embed")
        page.get_by_label("Tag head", exact=True).press("Enter")
        assert text(page, ".offer code").endswith("--tag head=head")


def test_on_a_touch_screen_charts_scroll_and_the_peak_comes_back(pages):
    for page in pages("inspect", DEMO, "--no-run"):
        peak = text(page, ".readout")
        page.touchscreen.tap(*place_of(page, 0.99))
        assert "at the peak" not in text(page, ".readout")
        page.get_by_text("Back to the peak").tap()
        assert text(page, ".readout") == peak
        screen = page.context.new_cdp_session(page)
        for chart in ("#timeline", "#modules"):
            page.locator(chart).evaluate("(e) => e.scrollIntoView({block: 'end'})")
            box, before = page.locator(chart).bounding_box(), page.evaluate("scrollY")
            x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
            for kind, rise in [("touchStart", 0), *(("touchMove", n) for n in (30, 60, 90))]:
                points = [{"x": x, "y": y - rise}]
                screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            page.wait_for_function(f"() => scrollY > {before}")
        assert text(page, ".readout") == peak


def test_topo(pages):
    for page in pages("topo", DEMO, "--mem-efficient"):
        assert charts(page) == ["timeline", "modules"]
        assert text(page, "#verdict.good").startswith("Validated on cpu")
        assert_peaks_agree(page)


def test_a_split_into_many_parts(pages):
    for page in pages("split", DEMO, "--unsupported", "Erf,Softmax", "--no-validate"):
        assert charts(page)[0] == "parts" and page.locator(".part").count() == 17
        assert "runs on the host" in text(page, ".legend")
        assert text(page, "#verdict").startswith("Not validated")
        assert page.locator(".arc").count() == len(rows(page, "Flows between parts")) > 16
        edges = "(all) => all.map((e) => e.getBoundingClientRect().%s)"
        arcs, boxes = page.locator(".arc"), page.locator(".part")
        assert max(arcs.evaluate_all(edges % "right")) <= min(boxes.evaluate_all(edges % "left"))


def test_a_control_edge_and_a_warning(pages):
    edge = "--control-edge", "/head/debug/Relu", "/head/MatMul"
    for page in pages(
        "split", DEMO, "--tags", "embed,encoder,head,debug", *edge, "--no-pin", "--no-validate"
    ):
        assert page.locator(".arc.control").count() == 1
        assert ["debug -> head", "", "(control edge)"] in rows(page, "Flows between parts")
        assert "will not obey the control edges" in text(page, "header")


def test_recompute(pages):
    for page in pages("recompute", training_step()):
        assert charts(page) == ["timeline", "curve"]
        assert_peaks_agree(page)


def test_fit(pages, processes):
    source = save("""g (float[N,16] x) => (float[N,16] y) {
        t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x) }""")
    for page in pages("fit", source, "--dim", "N=512", "--budget", "600KiB"):
        assert charts(page) == ["timeline", "curve"]
        assert_peaks_agree(page)
        assert "within the budget of 600.0 KiB" in text(page, "h1")
        assert (
            len(rows(page, "Regions that were sliced"))
            == page.locator("#timeline .point").count()
            == 1
        )
        assert "result, measured" in page.locator(".legend").last.text_content()


def test_specialize_and_merge(pages):
    for page in pages("specialize", DEMO, "--dim", "batch=1", "--no-validate"):
        assert text(page, "h1").startswith("Fixed batch=1")
        assert ["input_ids", "int64[1, sequence]"] in rows(page, "Inputs and outputs")
    graphcut.split(DEMO, "out", parts=2, validate=False)
    for page in pages("merge", "out", "--no-validate"):
        assert text(page, "h1").startswith("Merged 2 parts")


def test_convert_edit_diff_and_merged_models(pages):
    source = save(network())
    for page in pages("convert", source, "--precision", "int8", "-o", "small.onnx"):
        assert "int8" in text(page, "h1") and "needs 0.99" in text(page, "#verdict.good")
    for page in pages("edit", DEMO, "--append", "logits=softmax", "--rename", "input_ids=ids"):
        assert "softmax" in text(page, "main") and rows(page, "Inputs and outputs")
    for page in pages("diff", source, "small.onnx", code=1):
        assert rows(page, "Nodes") and "Nothing was run" in text(page, "#verdict")
    head = save("g (float[b,s,16] h) => (float[b,s,16] z) { z = Neg(h) }", "head.onnx")
    body = save("g (float[b,s,16] x) => (float[b,s,16] y) { y = Abs(x) }", "body.onnx")
    for page in pages("merge", body, head, "--connect", "y=h", "--no-validate"):
        assert rows(page, "Connections") == [["body", "y", "head", "h"]]


def test_validate_and_bisect(pages):
    other = save(mutate(onnx.load(DEMO), "scale", 0).model)
    for page in pages("validate", DEMO, other, code=1):
        assert "logits" in text(page, "h1") and "MISMATCH" in text(page, "#verdict.bad")
        assert page.locator("#errors .point").count() == 7
    for page in pages("bisect", DEMO, other, code=1):
        assert "at fault: /encoder/layer.1/attn/v/MatMul" in text(page, "h1")
        assert text(page, "#errors .annotation-text") == "encoder.layer.1.attn"
        assert "(assumed)" in text(page, "#sizes")


def test_bisect_draws_nan_apart_and_first(pages):
    source = """g (float[64] x) => (float[64] y, float[64] z) {
        ["/a/n"] y = Sin(x)  ["/b/n"] z = Abs(x) }"""
    other = save(source.replace("Sin", "Tanh").replace("Abs", "Sqrt"), "b.onnx")
    for page in pages("bisect", save(source), other, code=1):
        labels = page.locator("#errors .bartext").all()
        assert labels[0].text_content() == "NaN or no result"
        assert labels[0].bounding_box()["y"] < labels[1].bounding_box()["y"]
        assert text(page, "#errors .xtitle") == "relative error"


def test_bisect_ranks_a_conversion(pages):
    source = save(network())
    for page in pages("bisect", source, save(convert(source, "qdq"), "b.onnx"), code=1):
        assert page.locator("#errors .point").count() > 4
        assert "share" in text(page, "#errors .xtitle")
        assert f"the worst is {text(page, '#errors .annotation-text')}:" in text(page, "h1")


def test_names_stay_text(pages):
    model = onnx.load(DEMO)
    for node in model.graph.node:
        node.name = node.name.replace("encoder", "<script>") + HOSTILE.replace("/", "\\") * (
            node.op_type == "Erf"
        )
    model.graph.node[-1].name = HOSTILE
    model.graph.node[-1].output[0] = model.graph.output[-1].name = HOSTILE
    for page in pages("inspect", save(model), "--nodes", "op:Erf"):
        assert "/<script>/layer" in under_the_pointer(page)
        assert "<script>" in text(page, "#modules") and "<img" in rows(page, "Nodes")[0][0]
        assert page.evaluate("window.hacked") is None
        assert page.locator("main img, main script").count() == 0


def test_a_page_does_not_grow_with_the_model_and_keeps_its_heaviest_module(pages):
    layers = " ".join(
        f'["/layer.{n}/a"] a{n} = Mul(h{n}, w{n}) ["/layer.{n}/b"] h{n + 1} = Sin(a{n})'
        for n in range(1100)
    )
    weights = ", ".join(f"float w{n} = {{{n}}}" for n in range(1100))
    table = f"float[4096] table = {{{', '.join(['1'] * 4096)}}}"
    source = save(f"""g (int64[4] x) => (float[4] h1100) <{weights}, {table}> {{
        ["/embed/n"] h0 = Gather(table, x) {layers} }}""")
    for page in pages("inspect", source, "--no-run"):
        assert page.evaluate("data.sections[1].blocks[1].data.lines[0].steps.length") <= 2000
        assert "500 largest of 1,101 modules" in text(page, "main")
        assert "embed16.0 KiB" in page.locator("#modules .slicetext").all_text_contents()
