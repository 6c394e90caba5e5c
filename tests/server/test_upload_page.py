import threading

import pytest
from support.browser import Browser
from support.spot_model import DEFECT_BOX, add_anomaly_model, draw_part, encode_image, make_inspector, run_server

DROP_FILES_SCRIPT = """
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of arguments) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.getElementById("drop-zone").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
"""


@pytest.fixture(scope="module")
def shared_browser():
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    shared_browser.get("about:blank")
    shared_browser.console_messages.clear()
    shared_browser.requested_urls.clear()
    return shared_browser


@pytest.fixture
def select_file(browser, tmp_path):
    def write_and_select_file(name, content):
        (tmp_path / name).write_bytes(content)
        browser.query_selector("#image-input").send_keys(str(tmp_path / name))

    return write_and_select_file


def test_dropped_image_shows_verdict_and_polygons(browser, select_file):
    with run_server(make_inspector(classes=["<b>&hole"])) as (url, _):
        browser.get(url)
        browser.wait_for_text("#model", "escape rate is not known")
        browser.execute_script(DROP_FILES_SCRIPT, ["<i>part.png", list(encode_image(draw_part(DEFECT_BOX)))])
        browser.wait_for_text("#verdict", "reject")
        assert "<i>part.png: 1 defect" in browser.get_text("#summary")
        assert browser.get_texts("#defects td")[1] == "<b>&hole"
        image, polygon = (browser.query_selector(f"#overlay {tag}").rect for tag in ("image", "polygon"))
        zoom = image["width"] / 96
        assert [(polygon[axis] - image[axis]) / zoom for axis in "xy"] == pytest.approx(DEFECT_BOX[:2], abs=2)

        select_file("good.png", encode_image(draw_part()))
        browser.wait_for_text("#verdict", "pass")
        assert not browser.query_selector_all("#overlay polygon")
        browser.query_selector("a[href=docs]").click()
        browser.wait_for_text("h2", "POST /inspect")
        assert browser.get_texts("#Record + p + table tr:nth-child(4) td") == [
            "defects",
            "array of Defect",
            "In descending order of score.",
        ]
        assert not browser.console_messages
        assert browser.requested_urls
        assert all(request.startswith(url) for request in browser.requested_urls)


def test_reject_by_anomaly_model_alone_shows_its_region(browser, select_file):
    with run_server(add_anomaly_model(make_inspector(), 0.9, (30, 20, 60, 50))) as (url, _):
        browser.get(url)
        select_file("odd.png", encode_image(draw_part()))
        browser.wait_for_text("#verdict", "reject")
        assert "no defects, an anomalous region" in browser.get_text("#summary")
        assert browser.query_selector("#overlay polygon").get_dom_attribute("points") == "30 20 60 20 60 50 30 50"


def test_error_replaces_previous_verdict(browser, select_file):
    with run_server(token="secret") as (url, _):
        browser.get(url)
        select_file("good.png", encode_image(draw_part()))
        browser.wait_for_text("#summary", "token")
        browser.query_selector("#token").send_keys("secret")
        select_file("good.png", encode_image(draw_part()))
        browser.wait_for_text("#verdict", "pass")
        select_file("notes.png", b"hello")
        browser.wait_for_text("#summary", "not a JPEG")
        assert not browser.query_selector("#results").is_displayed()
    select_file("good.png", encode_image(draw_part()))
    browser.wait_for_text("#summary", "did not respond")


@pytest.mark.parametrize("event", ["drop without a file", "server stops", "server hangs"])
def test_pass_verdict_is_cleared_on_failure(browser, select_file, event):
    unblock_event = threading.Event()
    with run_server() as (url, server):
        browser.get(url)
        select_file("good.png", encode_image(draw_part()))
        browser.wait_for_text("#verdict", "pass")
        try:
            if event == "drop without a file":
                browser.execute_script(DROP_FILES_SCRIPT)
            elif event == "server stops":
                server.should_exit = True
            else:
                server.servers[0].get_loop().call_soon_threadsafe(unblock_event.wait, 60)
            browser.wait_for_text("#verdict", "error")
        finally:
            unblock_event.set()
