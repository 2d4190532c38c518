"""A real Chromium, with no traffic of its own."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        # A browser trusts loopback as if it had TLS. Under this name it acts as it does over plain HTTP.
        arguments = ["--host-resolver-rules=MAP shop.test 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
