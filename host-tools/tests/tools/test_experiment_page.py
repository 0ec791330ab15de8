# SPDX-License-Identifier: GPL-2.0-or-later
"""The page, in a real browser."""

import base64
import json
from dataclasses import replace

import pytest
from browser import opened
from defusedxml import ElementTree
from kvmeter.experiments.render.report import write_html
from kvmeter.experiments.results import Design, Factor, Published, Skipped
from selenium.webdriver.common.by import By
from synthetic import CR3_COST, INTEL, make_result

MARKUP = "<b id=x>&amp;</b>"
FORMULA = r"$\frac$ 页"


def users_own():
    factor = Factor(MARKUP, ("a", FORMULA))
    design = Design(
        MARKUP,
        MARKUP,
        (factor,),
        (FORMULA,),
        tuple({MARKUP: level} for level in factor.levels),
        notes=(MARKUP, "\x1b[2J"),
        published=(Published(*[MARKUP] * 4),),
    )
    result = make_result(design, timed_on=INTEL, blocks=3, controls=(("same", 1.2),))
    skipped = (Skipped({MARKUP: "a"}, MARKUP),)
    return replace(result, plan=replace(result.plan, context={MARKUP: MARKUP}, skipped=skipped))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    path = directory / "report.html"
    write_html([make_result(noise=0.01), make_result(CR3_COST, blocks=1), users_own()], path)
    with opened(path) as browser:
        yield browser


def article(page, number):
    return page.find_element(By.ID, f"experiment-{number}")


def test_it_asks_for_nothing_else(page):
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    requests = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    urls = {each["request"]["url"] for each in requests if each["documentURL"] == page.current_url}
    assert {url for url in urls if not url.startswith("data:")} == {page.current_url}
    assert page.get_log("browser") == []


def test_it_has_the_finding_the_plots_and_the_published_figure(page):
    pti = article(page, 1)
    assert pti.find_element(By.TAG_NAME, "h1").text.startswith(
        "In each getppid call, turning PTI on adds 120 ns, and"
    )
    assert "turning INVPCID off" in pti.find_element(By.CLASS_NAME, "finding").text
    beside = pti.find_element(By.CLASS_NAME, "beside").text
    assert all(text in beside for text in ("+92%", "Xeon E5-2640 v3", "Ours", "95% interval"))
    assert len(pti.find_elements(By.TAG_NAME, "img")) >= 5
    assert page.execute_script("return [...document.images].every(i => i.naturalWidth > 0)")
    assert "no intervals or verdicts" in article(page, 2).text


def test_a_failed_control_comes_before_the_finding(page):
    alert, finding = (
        article(page, 3).find_element(By.CLASS_NAME, c) for c in ("failure", "finding")
    )
    assert "A/A" in alert.text
    assert alert.location["y"] < finding.location["y"]
    assert not article(page, 1).find_elements(By.CLASS_NAME, "failure")


def test_users_text_stays_text(page):
    own = article(page, 3)
    assert own.find_element(By.CLASS_NAME, "name").text.endswith(f"{MARKUP}: {MARKUP}")
    assert f"changing {MARKUP} from a" in own.find_element(By.TAG_NAME, "h1").text
    assert not page.find_elements(By.ID, "x")
    assert r"\x1b[2J" in own.text
    uri = own.find_element(By.TAG_NAME, "img").get_attribute("src")
    assert FORMULA in ElementTree.fromstring(base64.b64decode(uri.partition(",")[2])).itertext()


@pytest.mark.parametrize("width", [360, 1400])
def test_it_fits_the_window(page, width):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    assert page.execute_script("return document.documentElement.scrollWidth") <= width
