"""The page, used with mouse and keys in headless Chromium."""

import os
import re
import shutil
from xml.etree import ElementTree as ET

import pytest
from playwright.sync_api import expect, sync_playwright

import onnxferry
from onnxferry.debug.view import sheets
from tests.debug.nestings import Nesting
from tests.debug.support import (
    COUNTDOWN_INPUTS,
    EXAMPLES,
    INNER,
    LOOP_IN_LOOP,
    Finding,
    chain,
    countdown,
    counter,
    with_functions,
)
from tests.onnx_models import CASES, parse

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LOWER = "outer/body/inner/body/lower"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page is tested in Chromium, which is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a view, and fails the test if the page has an error or asks for anything else."""
    page, faults = browser.new_page(viewport={"width": 1500, "height": 1300}, offline=True), []
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.endswith("page.html") or faults.append(request.url))

    def opened(view):
        (tmp_path / "page.html").write_text(view if isinstance(view, str) else view.html(), encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield opened
    page.close()
    assert not faults


def box(page, path):
    return page.locator(f'.box[data-path="{path}"]')


def own(page, path, part):
    return box(page, path).locator(f"> .{part}")


def search(page, text):
    page.keyboard.press("/")
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def test_loops_fold_and_unfold_in_place(show):
    page = show(onnxferry.view(LOOP_IN_LOOP / "model.onnx"))
    inner, product = "outer_loop/body/inner_loop", f"{INNER}/matmul_product"
    unfolded = own(page, inner, "card").bounding_box()
    own(page, inner, "fold").click()
    folded = own(page, inner, "card").bounding_box()
    expect(box(page, product)).to_have_count(0)
    assert (folded["x"], folded["y"]) == pytest.approx((unfolded["x"], unfolded["y"]), abs=1)
    assert folded["height"] < unfolded["height"] / 4
    page.click("#fold-all")
    expect(box(page, inner)).to_have_count(0)
    own(page, "outer_loop", "card").dblclick()
    own(page, inner, "fold").click()
    expect(box(page, product)).to_have_count(1)


def test_it_pans_and_zooms(show):
    page = show(onnxferry.view(countdown()))
    card = own(page, "x", "card")
    start = card.bounding_box()
    page.mouse.move(20, 300)
    page.mouse.down()
    page.mouse.move(120, 350)
    page.mouse.up()
    assert (card.bounding_box()["x"], card.bounding_box()["y"]) == pytest.approx((start["x"] + 100, start["y"] + 50))
    page.click("#zoom-in")
    assert card.bounding_box()["width"] == pytest.approx(1.3 * start["width"], rel=0.01)
    page.click("#fit")
    assert card.bounding_box() == pytest.approx(start)


def test_search_unfolds_the_way_to_a_node_and_selects_it(show):
    page = show(onnxferry.view(chain(2000)))
    expect(box(page, "n1234")).to_have_count(0)
    search(page, "v1234")
    expect(box(page, "n1234")).to_have_class(re.compile("selected"))
    expect(box(page, "n1234")).to_be_in_viewport()
    page.fill("#search", "no such thing")
    expect(page.locator("#results")).to_have_text("Nothing matches.")


def test_a_click_shows_path_attributes_weights_and_findings(show):
    page = show(onnxferry.view(EXAMPLES / "digits", findings=[Finding("fc3")]))
    panel = page.locator("#panel")
    own(page, "conv1", "card").click()
    for text in ("kernel_shape[3, 3]", "conv1_p0", "elements72", "deviation", "float32[batch, 8, 28, 28]"):
        expect(panel).to_contain_text(text)
    expect(page.locator(".box.layer.error")).to_have_count(1)
    page.keyboard.press("Escape")
    panel.get_by_role("button", name="fc3").click()
    expect(box(page, "fc3")).to_have_class(re.compile("error"))
    expect(panel.locator(".finding")).to_contain_text("Mend it.")


def test_selecting_a_node_lights_its_captured_values_across_the_borders(show):
    page = show(onnxferry.view(LOOP_IN_LOOP / "model.onnx"))
    own(page, f"{INNER}/matmul_product", "card").click()
    expect(page.locator(".edge.captured.lit")).to_have_count(3)
    page.keyboard.press("Escape")
    expect(page.locator(".lit")).to_have_count(0)


def test_a_custom_op_shows_its_documentation(show):
    page = show(onnxferry.view(CASES / "custom/fused_conv/model.onnx"))
    page.locator(".custom > .card").first.click()
    expect(page.locator("#panel h2")).to_have_text("com.microsoft::FusedConv")
    expect(page.locator("#panel")).to_contain_text("It can be rewritten in standard ops")


def test_stepping_shows_each_iterations_values_and_a_plot(show):
    model = countdown()
    page = show(onnxferry.view(model, trace=onnxferry.trace(model, COUNTDOWN_INPUTS)))
    expect(own(page, LOWER, "reading")).to_have_text("14.5 to 99")
    page.click("#forward")
    expect(own(page, LOWER, "reading")).to_have_text("13.5 to 98")
    own(page, LOWER, "card").click()
    for _ in range(6):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#when")).to_have_text("outer 1, inner 1")
    expect(page.locator("#panel .value").first).to_contain_text("range7.5 to 92")
    plot = page.locator("#panel .plot.steps")
    expect(plot).to_contain_text("99-8.5")
    plot.click(position={"x": plot.bounding_box()["width"] - 3, "y": 20})
    expect(page.locator("#when")).to_have_text("outer 3, inner 5")
    page.select_option("#loop", label="outer")
    page.click("#back")
    expect(own(page, "outer/body/a", "reading")).to_have_text("3.5 to 88")


def test_the_page_opens_where_the_trace_stopped(show, ferry, tmp_path):
    onnxferry.save(countdown(), tmp_path / "m.onnx")
    out = tmp_path / "stopped.html"
    assert ferry("view", tmp_path / "m.onnx", "--stop-at-nan", "-o", out).status == 1
    page = show(out.read_text())
    expect(page.locator("#panel .path")).to_have_text("outer/body/inner/body/take_root")
    expect(page.locator("#panel .finding")).to_contain_text("the first NaN")
    expect(own(page, "outer/body/inner/body/take_root", "reading")).to_contain_text("NaN")


def test_the_branch_that_was_not_taken_fades(show):
    case = CASES / "control/torch_growing_loop_in_if"
    page = show(onnxferry.view(case / "model.onnx", trace=onnxferry.trace(case / "model.onnx", case / "inputs.npz")))
    expect(box(page, "/If/else_branch")).to_have_class(re.compile("idle"))
    expect(box(page, "/If/then_branch")).not_to_have_class(re.compile("idle"))


def test_a_long_run_steps_through_what_was_kept(show):
    page = show(onnxferry.view(counter(), trace=onnxferry.trace(counter(), {"count": 5000})))
    page.locator("#slider").press("End")
    expect(page.locator("#when")).to_contain_text("loop 4999 (")
    expect(own(page, "loop/body/Add#0", "reading")).to_have_text("5000")


def test_each_call_of_a_function_shows_its_own_values(show):
    page = show(onnxferry.view(with_functions(), trace=onnxferry.trace(with_functions(), {"x": [[1.0, 2.0]]})))
    expect(own(page, "lab::Scale/multiply", "reading")).to_have_text(["2 to 4", "-24 to -12"])


@pytest.mark.parametrize(("seed", "waypoints"), [(0, 1500), (3, 1500), (5, 4)])
def test_the_page_draws_what_the_picture_does(show, monkeypatch, seed, waypoints):
    def numbers(texts):
        return [float(number) for text in texts for number in re.findall(r"-?[\d.]+(?:e-?\d+)?", text)]

    monkeypatch.setattr(sheets, "MOST_WAYPOINTS", waypoints)
    view = onnxferry.view(Nesting(seed).model)
    page, picture = show(view), list(ET.fromstring(view.svg()).iter())
    for style, name in (("box", "transform"), ("edge", "d"), ("arrow", "d")):
        drawn = page.locator(f"#world .{style}").evaluate_all(
            "(all, name) => all.map((each) => each.getAttribute(name))", name
        )
        expected = [each.get(name) for each in picture if each.get("class", "").startswith(f"{style} ")]
        assert numbers(drawn) == pytest.approx(numbers(expected), abs=0.01)
        assert expected


def test_the_models_text_stays_text(show):
    text = "</script><!--<img src=x onerror=console.log(1)>\"'&amp; $data ]]> \\N \x00\x1b\u2028"
    model = countdown()
    loop = model.graph.node[0]
    model.doc_string = model.producer_name = loop.doc_string = loop.name = text
    model.graph.input[0].name = loop.input[2] = model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = text
    loop.metadata_props.add(key=text, value=text)
    model.graph.node.add(op_type="__proto__", domain=text, name=text[:9], input=["y"], output=["z"])
    view = onnxferry.view(model, findings=[Finding("", code=text, message=text)])
    assert not list(ET.fromstring(view.svg()).iter("{http://www.w3.org/2000/svg}img"))
    assert "\x1b" not in str(view)
    page = show(view)
    assert text in page.locator("#panel").text_content()
    for card in page.locator("#world > g > .box > .card").all():
        card.click(position={"x": 14, "y": 10})
    page.fill("#search", "<img")
    expect(page.locator("#results")).to_contain_text("<img src=x")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_it_works_in_a_notebooks_frame(show):
    frame = show(f"<!doctype html>{onnxferry.view(countdown())._repr_html_()}").frame_locator("iframe")
    frame.locator("#fold-all").click()
    expect(frame.locator(".box.control")).to_have_count(1)


def test_a_loop_that_is_not_being_stepped_shows_one_iteration_and_no_mixture(show):
    loop = """[{0}] {0}_out = Loop (two, "", x) <body = b (int64 i, bool go, float a) => (bool on, float t) {{
        on = Identity (go) later = Cast <to = 9> (i)
        [if] t = If (later) <
            then_branch = p () => (float u) {{ u = Neg (a) }}, else_branch = q () => (float v) {{ v = Abs (a) }}
        >
    }}>"""
    nodes = " ".join(map(loop.format, ("one", "other")))
    model = parse(f"g (float x) => (float one_out, float other_out) <int64 two = {{2}}> {{ {nodes} }}")
    page = show(onnxferry.view(model, trace=onnxferry.trace(model)))
    page.select_option("#loop", label="one")
    expect(box(page, "other/body/if/else_branch")).to_have_class(re.compile("idle"))
    expect(box(page, "other/body/if/then_branch")).not_to_have_class(re.compile("idle"))
