# SPDX-License-Identifier: GPL-2.0-or-later
"""The flame graph, in a real browser."""

import json

import pytest
from browser import opened
from kvmeter.attribution import flame
from kvmeter.attribution.flame import Flames
from kvmeter.counters.code import Code, CodeRow, Mode
from kvmeter.hosts.info import lab_info
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select
from support import wait_until

MARKUP = "</script><b id=x>&amp;"
ROWS = (
    CodeRow("cpuid", Mode.USER, 0x401000, 60_000, 1000, "probe_cpu", None, "db", ("main",)),
    CodeRow("io", Mode.KERNEL, 1 << 63, 38_000, 9000, MARKUP),
    *(CodeRow("external_interrupt", Mode.USER, n, 1, 0) for n in range(2000)),
)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("flame") / "exits.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flame, "MOST_DRAWN", 40)
        Flames([path]).add(Code(ROWS, notes=(MARKUP,)), MARKUP, lab_info("amd"))
    with opened(path) as browser:
        browser.set_window_size(1200, 700)
        yield browser


def box(page, name):
    return page.execute_script(
        """return [...document.querySelectorAll(".slice")]
               .find(slice => slice.textContent === arguments[0])?.querySelector("path")""",
        name,
    )


def wait_for_share(page, name, share):
    def has_it():
        whole = page.find_element(By.ID, "graph").rect["width"]
        return (found := box(page, name)) and abs(found.rect["width"] / whole - share) < 0.01

    wait_until(has_it, f"{name} to take {share:.0%} of the width")


def test_it_draws_offline_and_keeps_names_as_text(page):
    wait_for_share(page, MARKUP, 0.38)
    heights = [box(page, name).rect["y"] for name in ("cpuid", "probe_cpu", "main", "db", "all")]
    assert heights == sorted(set(heights))
    assert len(page.find_elements(By.CLASS_NAME, "slice")) < 100
    assert not page.find_elements(By.ID, "x")
    assert page.title.endswith(MARKUP)
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    urls = [
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert not [url for url in urls if url.startswith("http")]
    assert not [entry for entry in page.get_log("browser") if entry["level"] == "SEVERE"]


def test_search_time_and_zoom(page):
    before = box(page, "probe_cpu").value_of_css_property("fill")
    # Both probe_cpu and the cpuid above it match, but their exits count once.
    page.find_element(By.ID, "search").send_keys("CPU")
    wait_until(lambda: box(page, "probe_cpu").value_of_css_property("fill") != before, "a colour")
    assert page.find_element(By.ID, "matched").text == "60.0% match"

    Select(page.find_element(By.ID, "measure")).select_by_visible_text("EMULATED time")
    wait_for_share(page, "probe_cpu", 0.1)
    assert page.find_element(By.ID, "folded").get_attribute("href").startswith("blob:")

    ActionChains(page).click(box(page, "main")).perform()
    wait_for_share(page, "probe_cpu", 1)
