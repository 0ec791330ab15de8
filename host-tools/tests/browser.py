# SPDX-License-Identifier: GPL-2.0-or-later
"""A real browser, with no network of its own."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


def installed(program):
    path = shutil.which(program)
    assert path, f"{program} is not on PATH: install chromium and chromium-driver"
    return path


@contextmanager
def opened(path):
    options = webdriver.ChromeOptions()
    options.binary_location = installed("chromium")
    for flag in (*FLAGS.split(), f"--user-data-dir={path.parent / 'profile'}"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(installed("chromedriver"))) as browser:
        browser.get(path.as_uri())
        yield browser
