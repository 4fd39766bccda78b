"""The page of `explain --html`, in a real browser."""

import shutil

import onnx
import pytest
from support import SHARED, command, model, needs_shared, normal

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '</script><img src=x onerror="document.title=1"><!-- & $data'


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def opened(browser, tmp_path):
    page, complaints = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))

    def open_page(path, *flags):
        assert command("explain", path, "--html", tmp_path / "page.html", *flags).status == 0
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert not complaints


def test_names_are_text_and_scopes_fold(opened, tmp_path):
    source = model(
        """g (float[2,3] x) => (float loss) {
            a = MatMul(x, w) b = Tanh(a) c = com.acme.Cube(b) loss = ReduceSum<keepdims=0>(c)
        }""",
        domains=["com.acme"],
        w=normal(3, 3),
    )
    for node, name in zip(source.graph.node, ["/__proto__/MatMul", "/__proto__/Tanh", MARKUP, "total"]):
        node.name = name
    onnx.save(source, tmp_path / "m.onnx")
    page = opened(tmp_path / "m.onnx")
    assert "apply would fail" in page.inner_text("#status") and page.locator(".box").count() == 5
    page.click("#fold")
    assert page.locator(".box").count() == 4
    page.locator(".box", has_text="__proto__").dblclick()
    assert page.locator(".box").count() == 5
    page.click(".box.blocked.culprit")
    assert page.inner_text("#panel h2") == MARKUP and "no gradient for com.acme::Cube" in page.inner_text("#panel")
    assert page.locator("img").count() == 0 and page.title() == "m.onnx · rewriter explain"


@needs_shared
def test_yolo_opens_folded_and_search_reveals_a_node(opened):
    flags = ["--stop", "/Mul_77_output_0", "--stop", "/Div_23_output_0", "--freeze", "net.model.0.*"]
    page = opened(SHARED / "cases/first/yolov8n_loss/model.onnx", *flags)
    assert page.locator(".box").count() < 400
    assert page.locator(".box.stopped").count() == 2 and page.locator(".box.frozen").count() == 1
    page.fill("#search", "net.model.4.m.1.cv2.conv.weight")
    page.press("#search", "Enter")
    playwright.expect(page.locator(".box.chosen")).to_be_in_viewport()
    assert "m.1/cv2/conv/Conv" in page.text_content(".box.chosen") and page.locator(".edge.lit").count() > 10
