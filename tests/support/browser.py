"""A headless Firefox, which `./run test` installs."""

import os
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium.webdriver import Firefox, FirefoxOptions, FirefoxService
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

# Firefox's own background requests go to a proxy that refuses connections; loopback itself bypasses the proxy.
OFFLINE_PREFERENCES = {
    "network.proxy.type": 1,
    **{f"network.proxy.{scheme}": "127.0.0.1" for scheme in ("http", "ssl")},
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "network.dns.disablePrefetch": True,
}


def get_test_tools_directory():
    if "CASTSCAN_TEST_TOOLS" not in os.environ:
        pytest.fail("CASTSCAN_TEST_TOOLS is not set. Use `./run test`, which installs Firefox and an S3 server.")
    return Path(os.environ["CASTSCAN_TEST_TOOLS"])


class Browser(Firefox):
    """Records console output and uncaught errors in `console_messages`, and each request in `requested_urls`."""

    def __init__(self):
        tools_directory = get_test_tools_directory()
        options = FirefoxOptions()
        options.binary_location = str(tools_directory / "bin/FirefoxApp/firefox")
        options.add_argument("--headless")
        options.enable_bidi = True
        # Bound without listening: it refuses connections, and no other process can take the port.
        self._proxy_socket = socket.socket()
        self._proxy_socket.bind(("127.0.0.1", 0))
        proxy_ports = {
            f"network.proxy.{scheme}_port": self._proxy_socket.getsockname()[1] for scheme in ("http", "ssl")
        }
        options.preferences.update(OFFLINE_PREFERENCES | proxy_ports)
        library_environment = {
            "LD_LIBRARY_PATH": str(tools_directory / "lib"),
            "FONTCONFIG_PATH": str(tools_directory / "etc/fonts"),
        }
        super().__init__(
            options, FirefoxService(str(tools_directory / "bin/geckodriver"), env=os.environ | library_environment)
        )
        self.console_messages, self.requested_urls = [], []
        self.script.add_console_message_handler(self.console_messages.append)
        self.script.add_javascript_error_handler(self.console_messages.append)
        self.network.add_event_handler("before_request_sent", self._record_request)

    def quit(self):
        with self._proxy_socket:
            super().quit()

    def _record_request(self, event):
        url = event["request"]["url"]
        if not url.startswith("data:"):
            self.requested_urls.append(url.removeprefix("blob:"))

    def query_selector(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def query_selector_all(self, selector):
        return self.find_elements(By.CSS_SELECTOR, selector)

    def get_text(self, selector):
        return self.query_selector(selector).get_property("innerText")

    def get_texts(self, selector):
        return [element.get_property("innerText") for element in self.query_selector_all(selector)]

    def wait_for_text(self, selector, expected, timeout_seconds=30):
        WebDriverWait(self, timeout_seconds, poll_frequency=0.02).until(
            lambda _: expected in self.query_selector(selector).get_property("textContent"),
            f"{selector} did not contain {expected!r} after timeout_seconds={timeout_seconds}",
        )

    def set_viewport_width(self, width):
        self.browsing_context.set_viewport(self.current_window_handle, {"width": width, "height": 900})

    @contextmanager
    def emulate_print_media(self):
        """WebDriver cannot emulate a media type, so `print` and `screen` are swapped in the style sheets."""
        swap_media_types_script = """
            for (const rule of [...document.styleSheets].flatMap((sheet) => [...sheet.cssRules])) {
                if (rule.media) rule.media.mediaText =
                    rule.media.mediaText.replace(/print|screen/g, (type) => (type === "print" ? "screen" : "print"));
            }"""
        self.execute_script(swap_media_types_script)
        try:
            yield
        finally:
            self.execute_script(swap_media_types_script)
