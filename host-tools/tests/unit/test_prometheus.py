# SPDX-License-Identifier: GPL-2.0-or-later
"""The exporter, on simulated VMs."""

import gzip
import socket
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from kvmeter.monitor.http_server import MOST_CLIENTS
from prometheus_client import parser
from prometheus_client.openmetrics import parser as strict_parser
from scraping import EVERYTHING, ask, exporter, get, once, series, value
from simulated_qemu import EXITS_PER_SECOND, SimulatedVm, serving
from support import PATIENCE, assert_refused, kvmeter, wait_until


def test_what_is_not_observed_has_no_series(short_path):
    stopped = {"observed_cr3_changes": 2}
    text = once(
        short_path,
        stock=SimulatedVm(patched=False),
        stopped=SimulatedVm(more_statistics=stopped),
        lab=SimulatedVm(observed=EVERYTHING, in_lab=True),
    )

    def having(name):
        return {sample.labels["vm"] for sample in series(text, name)}

    assert having("exits_total") == having("kvm_events_total") == {"stock", "stopped", "lab"}
    assert having("reason_exits_total") == {"stopped", "lab"}
    for name in ("cr3_writes", "invpcids", "invlpgs", "reason_seconds", "away_seconds"):
        assert having(f"{name}_total") == {"lab"}
    times = [line for line in text.splitlines() if "_seconds" in line and 'vm="lab"' in line]
    assert {'clock="emulated"' in line for line in times} == {True}
    # Three vCPUs' worth of 100 exits of 50 us, for 1,001 seconds.
    assert value(text, "reason_seconds_total", reason="cpuid") == pytest.approx(15.015)


def test_a_vm_cannot_add_labels(short_path):
    newer = {f"exit_new_{number}": 1 for number in range(500)} | {'odd"name\n': 1}
    text = once(short_path, plain=SimulatedVm(), newer=SimulatedVm(more_statistics=newer))
    assert text.count('vm="newer"') == text.count('vm="plain"')
    assert value(text, "reason_exits_total", vm="newer", reason="other") == 2 * 500


def test_each_vcpu_on_request(short_path):
    text = once(short_path, "--per-vcpu", vm=SimulatedVm(seconds=0))
    samples = series(text, "reason_exits_total", reason="io")
    assert {s.labels["vcpu"]: s.value for s in samples} == {"0": 700, "1": 1400}


def test_sums_never_fall_while_the_vm_lives(short_path):
    vm = SimulatedVm(seconds=0)
    each = sum(EXITS_PER_SECOND.values())
    with serving(vm, short_path / "vm"), exporter(short_path, "--qmp", "vm") as url:
        assert value(get(url), "exits_total") == each + 2 * each
        vm.vcpus = 1
        text = get(url)
        assert (value(text, "exits_total"), value(text, "vcpus")) == (2 * each + 2 * each, 1)
        vm.restart()
        assert value(get(url), "exits_total") == each


def test_dead_vms_are_down_and_are_not_waited_for_again(short_path):
    silent = SimulatedVm(silent=True)
    with (
        serving(SimulatedVm(), short_path / "a.qmp"),
        serving(silent, short_path / "b.qmp"),
        exporter(short_path, "--qmp", "*.qmp", "--qmp", "absent", "--timeout", 2) as url,
    ):

        def up():
            return {sample.labels["vm"]: sample.value for sample in series(get(url), "up")}

        for _ in range(4):
            assert up() == {"a.qmp": 1, "b.qmp": 0, "absent": 0}
        # Had each scrape waited for it, each would have made a connection.
        assert silent.connections < 4
        silent.silent = False
        with serving(SimulatedVm(), short_path / "c.qmp"):
            wait_until(lambda: up() == {"a.qmp": 1, "b.qmp": 1, "c.qmp": 1, "absent": 0}, "all up")
    assert (short_path / "exporter.log").read_text().count("absent") == 1


def test_a_name_cannot_forge_a_series(short_path):
    name = 'a"} 1\nb\\'
    assert value(once(short_path, **{name: SimulatedVm()}), "up", vm=name) == 1


def test_a_client_chooses_the_format_and_the_series(short_path):
    # Prometheus 2 sends this.
    accept = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5,*/*;q=0.1"
    vm = SimulatedVm(observed=EVERYTHING, contended=True, frozen=True)
    with serving(vm, short_path / "vm"), exporter(short_path, "--qmp", "vm") as url:
        plain = list(parser.text_string_to_metric_families(get(url)))
        with ask(url, Accept=accept, Accept_Encoding="gzip") as reply:
            assert reply.headers.get_content_type() == "application/openmetrics-text"
            text = gzip.decompress(reply.read()).decode()
        assert list(strict_parser.text_string_to_metric_families(text)) == plain != []

        text = get(f"{url}?name[]=kvmeter_up&name%5B%5D=kvmeter_exits_total&name[]=absent")
        chosen = [family for family in plain if family.name in ("kvmeter_up", "kvmeter_exits")]
        assert list(parser.text_string_to_metric_families(text)) == chosen != []
        with ask(url, "OPTIONS") as reply:
            assert (reply.headers["Allow"], reply.read()) == ("OPTIONS,GET", b"")


def test_once_fails_if_no_vm_was_read_and_still_says_which(short_path):
    result = kvmeter("export", "--once", "--qmp", "absent", cwd=short_path)
    assert (result.returncode, value(result.stdout, "up", vm="absent")) == (2, 0)


def test_abandoned_and_idle_clients_hold_up_nobody(short_path):
    vm, may_answer = SimulatedVm(), threading.Event()
    reply = vm._reply
    vm._reply = lambda command: may_answer.wait() and reply(command)
    options = ("--qmp", "vm", "--timeout", PATIENCE)
    with (
        serving(vm, short_path / "vm"),
        exporter(short_path, *options) as url,
        ExitStack() as stack,
    ):

        def connect():
            return socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE)

        for _ in range(10):
            with connect() as client:
                client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        idle = [stack.enter_context(connect()) for _ in range(MOST_CLIENTS + 1)]
        assert idle[0].recv(1) == b""
        may_answer.set()
        assert value(get(url), "up") == 1
        # One reading for the ten, and one for a scrape that came after it had ended.
        assert vm.connections <= 3
    assert "Traceback" not in (short_path / "exporter.log").read_text()


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(kvmeter("export", "--qmp", "vm", "--port", port), port, "another --port")
