"""The page, used with mouse and keys in headless Chromium, and in Firefox where that is installed."""

import os
import re
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path
from xml.etree import ElementTree as ET

import numpy as np
import onnx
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
    encoder,
    with_functions,
)
from tests.onnx_models import CASES, parse, saved

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WINDOW = {"width": 1500, "height": 1300}
LOWER = "outer/body/inner/body/lower"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    names = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}[request.param]
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        is_required = os.environ.get("CI") and request.param == "chromium"
        (pytest.fail if is_required else pytest.skip)(f"{names[0]} is not on PATH")
    with sync_playwright() as playwright:
        if request.param == "chromium":
            started = playwright.chromium.launch(executable_path=program, args=FLAGS)
        else:
            launcher = tmp_path_factory.mktemp("firefox") / "launch"
            command = shlex.join([sys.executable, str(Path(__file__).with_name("firefox.py")), program])
            launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            launcher.chmod(0o755)
            started = playwright.firefox.launch(channel="moz-firefox", executable_path=launcher)
        yield started
        started.close()


@pytest.fixture(scope="module")
def tab(browser):
    """One page for all tests, with a list of its errors and of all else that it asks for."""
    page, faults = browser.new_page(viewport=WINDOW, offline=True), []
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on(
        "request", lambda request: request.url.partition("#")[0].endswith("page.html") or faults.append(request.url)
    )
    return page, faults


@pytest.fixture
def show(tab, tmp_path):
    """Opens a view, and fails the test if the page has a fault."""
    page, faults = tab
    faults.clear()

    def opened(view, fragment=""):
        (tmp_path / "page.html").write_text(view if isinstance(view, str) else view.html(), encoding="utf-8")
        page.goto("about:blank")
        page.goto((tmp_path / "page.html").as_uri() + fragment)
        return page

    yield opened
    page.set_viewport_size(WINDOW)
    assert not faults


def box(page, path):
    return page.locator(f'.box[data-path="{path}"]')


def own(page, path, part):
    return box(page, path).locator(f"> .{part}")


def search(page, text):
    page.keyboard.press("/")
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def type_iteration(page, text):
    page.fill("#iteration", text)
    page.press("#iteration", "Enter")


def command_in(locator):
    """The arguments after `onnxferry`."""
    return shlex.split(locator.locator(".command").last.text_content())[1:]


def growth(count):
    """Grows by a twentieth in each iteration, until it passes float32's limit. Even iterations halve a copy."""
    return parse(f"""g (float x) => (float y, float[n] all)
            <int64 count = {{{count}}}, int64 two = {{2}}, float rate = {{1.05}}, float half = {{0.5}}> {{
        [loop] y, all = Loop (count, , x) <body = b (int64 i, bool go, float a) => (bool on, float next, float seen) {{
            [grow] next = Mul (a, rate)
            rest = Mod (i, two) odd = Cast <to = 9> (rest) on = Identity (go)
            [if] seen = If (odd) <
                then_branch = p () => (float u) {{ [copy] u = Identity (a) }},
                else_branch = q () => (float v) {{ [halve] v = Mul (a, half) }}
            >
        }}>
    }}""")


@cache
def long_run():
    return onnxferry.view(growth(3000), inputs={"x": 1.0}).html()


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


EXPORTS = {
    "encoder": CASES.parent / "pytorch/encoder-script-any.onnx",
    "llama": CASES / "custom/llama_transformer_optimizer/model.onnx",
    "keras": CASES / "control/tf_keras_rnn/model.onnx",
}


@cache
def export(name):
    return onnxferry.view(EXPORTS[name], findings=()).html()


@pytest.mark.parametrize("name", EXPORTS)
def test_a_real_export_opens_whole_in_its_width_and_large_enough_to_read(show, name):
    page = show(export(name))
    drawing, canvas = page.locator("#world").bounding_box(), page.locator("#canvas").bounding_box()
    assert 0 <= drawing["x"] < drawing["x"] + drawing["width"] <= canvas["width"]
    assert 12.5 * page.evaluate("document.querySelector('.title').getScreenCTM().a") >= 10
    assert page.locator(".box").count() < 60


def test_a_real_export_unfolds_by_its_modules_down_to_a_weight(show):
    page = show(export("llama"))
    own(page, "lm/layers.1", "fold").click()
    page.click("#fit")
    own(page, "lm/layers.1/mlp", "card").click()
    expect(page.locator("#panel .path")).to_have_text("lm/layers.1/mlp")
    page.locator("#panel").get_by_role("button", name="/lm/layers.1/mlp/up_proj/MatMul", exact=True).click()
    graph = onnx.load(EXPORTS["llama"]).graph
    name = next(node.input[1] for node in graph.node if node.name == "/lm/layers.1/mlp/up_proj/MatMul")
    weight = next(onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name)
    expect(page.locator("#panel")).to_contain_text(f"first values[{weight[0, 0]:.4g}, {weight[0, 1]:.4g}, ")
    expect(page.locator("#panel")).to_contain_text(f"range{weight.min():.4g} to {weight.max():.4g}")


def test_repeated_blocks_say_so_and_counts_agree(show):
    page = show(onnxferry.view(encoder()))
    expect(own(page, "encoder", "subtitle")).to_have_text("4 blocks of the same ops")
    expect(page.locator("#panel")).to_contain_text("nodes41")
    expect(own(page, "encoder/layer.2", "row").last).to_have_text("10 nodes")
    own(page, "encoder/layer.2", "card").click()
    expect(page.locator("#panel")).to_contain_text("nodes10")


def test_an_edge_is_hit_from_beside_it_and_lists_its_producer_and_readers(show):
    page = show(onnxferry.view(parse("g (float[n, 2] x) => (float[n, 2] y) { [a] h = Neg (x) [b] y = Mul (h, h) }")))
    card = own(page, "a", "card").bounding_box()
    page.mouse.click(card["x"] + card["width"] / 2 + 5, card["y"] + card["height"] + 2)
    expect(page.locator("#panel")).to_have_text("Valuehfloat32[n, 2]Producera NegReadersb Mul")
    page.locator("#panel").get_by_role("button", name="a", exact=True).click()
    expect(box(page, "a")).to_have_class(re.compile("selected"))
    page.locator(".label").first.click()
    expect(page.locator("#panel .path")).to_have_text("x")


def test_a_loops_panel_has_its_body_and_what_that_carries_and_captures(show):
    panel = show(onnxferry.view(countdown()), "#node=outer/body/inner").locator("#panel")
    expect(panel.locator(".path")).to_have_text(["outer/body/inner", "outer/body/inner/body"])
    expect(panel).to_contain_text("starts asa float32[2]comes in asc float32[2]goes on asd float32[2]ends asb")
    expect(panel).to_contain_text("It capturesone float32[]")
    panel.get_by_role("button", name="one").click()
    expect(panel).to_contain_text(f"Readers{LOWER} Sub")


def test_the_command_for_a_node_in_a_second_call_extracts_that_call(show, ferry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = show(onnxferry.view(saved(with_functions(), tmp_path / "my model.onnx"), findings=()))
    page.click("#fit")
    own(page, "lab::Scale/multiply", "card").last.click()
    expect(page.locator("#panel .path")).to_have_text("second > lab::Block/scale > lab::Scale/multiply")
    assert ferry(*command_in(page.locator("#panel"))).status == 0
    (name,) = [value.name for value in onnx.load("part.onnx").graph.input]
    (result,) = onnxferry.run("part.onnx", {name: [[1.0, 2.0]]}).values()
    assert result.tolist() == [[-3, -6]]


def test_back_reload_and_a_link_restore_selection_folding_and_iteration(show):
    def is_as_it_was(page):
        expect(page.locator("#panel .path").first).to_have_text("outer/body/inner")
        expect(box(page, LOWER)).to_have_count(0)
        expect(page.locator("#when")).to_have_text("outer 2, inner 4")

    view = onnxferry.view(countdown(), inputs=COUNTDOWN_INPUTS)
    page = show(view)
    type_iteration(page, "2,4")
    own(page, "outer/body/inner", "fold").click()
    own(page, "outer/body/inner", "card").click()
    link = page.evaluate("location.hash")
    search(page, "lower")
    page.click("#forward")
    expect(page.locator("#when")).to_have_text("outer 2, inner 5")
    page.evaluate("history.go(-2)")
    is_as_it_was(page)
    page.reload()
    is_as_it_was(page)
    is_as_it_was(show(view, link))


@pytest.mark.parametrize("rest", ["", "&at=x,-1&loop=none&span=-&box=__proto__", "&open=0-99999999999,x&at=9"])
def test_a_link_that_names_a_node_unfolds_to_it_whatever_else_it_holds(show, rest):
    page = show(onnxferry.view(encoder()), f"#node=/encoder/layer.3/mlp/Relu{rest}")
    expect(box(page, "/encoder/layer.3/mlp/Relu")).to_be_in_viewport()


def test_keys_select_fold_pan_and_follow_values(show):
    page = show(onnxferry.view(encoder()))
    path, press = page.locator("#panel .path"), page.keyboard.press
    for key in ("j", "j", "j", "j", "Enter", "j", "Enter", "j", "j", "k"):
        press(key)
    expect(path).to_have_text("/encoder/layer.0/attention/MatMul")
    for key in ("p", "Tab", "Enter"):
        press(key)
    expect(path).to_have_text("start")
    press("Tab")
    press("Enter")
    expect(path).to_have_text("/embed/Tanh")
    search(page, "layer.0/attention/Mul")
    for key in ("u", "u", "Enter"):
        press(key)
    expect(box(page, "encoder/layer.0/attention")).to_have_count(0)
    start = own(page, "x", "card").bounding_box()
    press("ArrowRight")
    press("ArrowDown")
    moved = own(page, "x", "card").bounding_box()
    assert (moved["x"], moved["y"]) == pytest.approx((start["x"] - 80, start["y"] - 80), abs=0.5)


def test_a_small_window_has_all_controls_and_most_of_it_for_the_drawing(show):
    page = show(long_run())
    page.set_viewport_size({"width": 400, "height": 700})
    page.reload()
    for control in page.locator("header button, #search, footer > button, #iteration, #panel").all():
        area = control.bounding_box()
        assert 0 <= area["x"] < area["x"] + area["width"] <= 400.5
        assert area["y"] + area["height"] <= 700.5
    canvas = page.locator("#canvas").bounding_box()
    assert (canvas["width"], canvas["height"] > 300) == (400, True)
    expect(own(page, "x", "card")).to_be_in_viewport()


CONTRASTS = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (colour) => {
        pen.fillStyle = colour;
        pen.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const fill = (each) => luminance(getComputedStyle(each).fill);
    const texts = [...document.querySelectorAll(".box > text:not(.mark, .label)")];
    return texts.map((text) => fill(text) / fill(text.parentNode.querySelector(".card")));
}"""


def test_the_dark_theme_has_light_text_that_stands_out(show, browser):
    page = show(long_run())
    assert max(page.evaluate(CONTRASTS)) < 1 / 4
    page.click("#theme")
    assert min(page.evaluate(CONTRASTS)) > 4
    if browser.browser_type.name == "chromium":
        page.emulate_media(color_scheme="dark")
        page.reload()
        contrasts = page.evaluate(CONTRASTS)
        page.emulate_media(color_scheme="light")
        assert min(contrasts) > 4


def test_the_first_infinity_is_flagged_and_leads_to_its_iteration(show):
    with np.errstate(over="ignore"):
        first = int(np.isinf(np.cumprod(np.full(3000, 1.05, np.float32))).argmax())
    page = show(long_run())
    expect(box(page, "loop/body/grow")).to_have_class(re.compile("warning"))
    page.get_by_role("button", name="Go there").click()
    expect(page.locator("#iteration")).to_have_value(str(first))
    expect(own(page, "loop/body/grow", "reading")).to_have_text("1 NaN or infinite")
    type_iteration(page, "0")
    mark = page.locator(".plot .nonfinite.first").bounding_box()
    page.mouse.click(mark["x"] + mark["width"] / 2, mark["y"] + 10)
    expect(page.locator("#iteration")).to_have_value(str(first))


def test_an_if_names_its_branch_in_each_kept_iteration_of_a_long_loop(show):
    page = show(long_run(), "#node=loop/body/if")
    for at, taken, idle in (("16", "else_branch", "then_branch/copy"), ("2999", "then_branch", "else_branch/halve")):
        type_iteration(page, at)
        expect(own(page, "loop/body/if", "reading")).to_have_text(taken)
        expect(page.locator("#panel")).to_contain_text(f"It took {taken} at loop {at}.")
        expect(own(page, f"loop/body/if/{idle}", "reading")).to_have_text("not run")
    type_iteration(page, "17")
    expect(own(page, "loop/body/if/else_branch/halve", "reading")).to_have_text("not kept")
    expect(page.locator(".idle")).to_have_count(0)
    type_iteration(page, "3000")
    expect(own(page, "loop/body/grow", "reading")).to_have_text("not run")
    expect(page.locator("#keep")).to_be_hidden()


@pytest.mark.parametrize(("typed", "last"), [("101", 101), ("101-131", 131)])
def test_the_command_for_iterations_that_were_not_kept_keeps_them(show, ferry, tmp_path, monkeypatch, typed, last):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", count=np.int64(1000))
    page = show(onnxferry.view(saved(counter(), tmp_path / "m.onnx"), inputs=tmp_path / "in.npz", findings=()))
    expect(page.locator("#keep")).to_be_hidden()
    type_iteration(page, typed)
    assert ferry(*command_in(page.locator("#keep"))).status == 0
    page = show(Path("kept.html").read_text(encoding="utf-8"))
    reading = own(page, "loop/body/Add#0", "reading")
    expect(reading).to_have_text("102")
    type_iteration(page, str(last))
    expect(reading).to_have_text(str(last + 1))
    type_iteration(page, "500")
    expect(reading).to_have_text("not recorded")
    expect(page.locator("#keep")).to_contain_text("--iteration 500 ")


def test_what_is_typed_must_be_an_iteration(show):
    page = show(long_run())
    for text in ("x", "1,2", "9-3", "-1"):
        type_iteration(page, text)
        expect(page.locator("#iteration:invalid")).to_have_count(1)
    expect(page.locator("#when")).to_contain_text("loop 0 ")


def test_a_chart_has_a_log_scale_and_zooms(show):
    def heights():
        return np.array(re.findall(r"[ML](\S+) ([^L]+)", plot.locator(".mean").get_attribute("d")), float).T

    page = show(long_run(), "#node=loop/body/grow")
    plot = page.locator("#panel .plot.steps")
    assert np.corrcoef(heights())[0, 1] > -0.5
    page.get_by_role("button", name="Log scale").click()
    assert np.corrcoef(heights())[0, 1] < -0.9999
    area = plot.bounding_box()
    page.mouse.move(area["x"] + 0.3 * area["width"], area["y"] + 30)
    page.mouse.down()
    page.mouse.move(area["x"] + 0.4 * area["width"], area["y"] + 30)
    page.mouse.up()
    first, last = map(int, re.search(r"span=(\d+)-(\d+)", page.evaluate("location.hash")).groups())
    high, low, start, _, end = plot.locator("text").all_text_contents()
    assert (int(start), int(end)) == (first, last)
    assert 0 < first < last < 1000
    assert (float(low), float(high)) == pytest.approx((1.05 ** (first + 1), 1.05 ** (last + 1)), rel=0.05)
    page.get_by_role("button", name="Zoom in").last.press("Enter")
    assert int(plot.locator("text").last.text_content()) < last
    page.get_by_role("button", name="All iterations").click()
    expect(plot).to_contain_text("3,000 iterations")


def test_with_one_iteration_recorded_the_others_are_not_said_not_to_have_run(show):
    page = show(onnxferry.view(countdown(), inputs=COUNTDOWN_INPUTS, iteration=(1, 2)))
    reading = own(page, LOWER, "reading")
    expect(reading).to_have_text("6.5 to 91")
    for at, text in (("0,2", "not recorded"), ("1,3", "not recorded"), ("1,6", "not run"), ("4,2", "not run")):
        type_iteration(page, at)
        expect(reading).to_have_text(text)


def test_at_the_limit_of_iterations_the_page_opens_on_the_last_that_ran(show):
    page = show(onnxferry.view(counter(), inputs={"count": 5000}, max_iterations=700))
    expect(page.locator("#panel .finding")).to_contain_text("700 iterations, which is the limit")
    expect(own(page, "loop/body/Add#0", "reading")).to_have_text("700")


def test_an_inner_loop_shows_its_last_iteration(show):
    model = countdown()
    model.graph.initializer[1].int64_data[0] = 333
    page = show(onnxferry.view(model, inputs={"x": [2000.0, 3000.0]}), "#loop=outer&at=1")
    expect(own(page, "outer/body/inner", "reading")).to_have_text("iteration 332")
    expect(own(page, LOWER, "reading")).to_have_text("1334 to 2334")


def test_a_profile_colours_the_way_to_the_node_that_adds_the_error(show):
    page = show(onnxferry.view(encoder(), inputs={"x": [[1.0, 2.0]]}, compare_model=encoder(fault=2), profile=True))
    expect(page.locator(".hot")).to_have_count(1)
    expect(page.locator(".hot")).to_have_attribute("data-path", "encoder/layer.2")
    fills = [own(page, f"encoder/layer.{at}", "card").evaluate("card => getComputedStyle(card).fill") for at in (1, 2)]
    assert fills[0] != fills[1]
    page.locator("#ranking button").first.click()
    expect(page.locator(".hot.selected")).to_have_attribute("data-path", "/encoder/layer.2/mlp/MatMul")
    expect(page.locator(".hot > .reading")).to_contain_text("adds 0.")
    expect(page.locator("#panel")).to_contain_text("with inherited")
