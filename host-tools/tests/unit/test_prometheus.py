# SPDX-License-Identifier: GPL-2.0-or-later
"""The exporter before Debian's Prometheus and promtool, and simulated VMs."""

import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

import pytest
from kvmeter.build.cache import product
from kvmeter.build.debian import Package, download
from kvmeter.build.steps import Step
from kvmeter.cleanup import owned_process
from prometheus_client.parser import text_string_to_metric_families
from simulated_qemu import EXITS_PER_SECOND, SimulatedVm, serving
from support import KVMETER, PATIENCE, assert_refused, kvmeter, wait_until

EVERYTHING = frozenset({"cr3", "invpcid", "invlpg", "timing"})
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="session")
def prometheus_programs():
    """Unpacked and not installed, since the package would start a service."""

    def unpack(directory):
        step = Step("Fetching Prometheus", directory)
        (package,) = download(Package("prometheus"), "2", step, "apt's sources").glob("*.deb")
        step.run("dpkg-deb", "--extract", package, "root")

    return product("prometheus", "2", unpack) / "root/usr/bin"


def get(url):
    with _direct.open(url, timeout=PATIENCE) as reply:
        return reply.read().decode()


@contextmanager
def exporter(directory, *arguments):
    log = directory / "exporter.log"
    argv = [KVMETER, "export", "--port", "0", *map(str, arguments)]
    with log.open("w") as file, owned_process(argv, stderr=file, cwd=directory) as process:
        wait_until(lambda: "\n" in log.read_text() or process.poll(), "the exporter")
        yield re.match(r"Serving (http://127\.0\.0\.1:\d+/metrics)\n", log.read_text())[1]


def series(text, name, **labels):
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"kvmeter_{name}" and labels.items() <= sample.labels.items()
    ]


def value(text, name, **labels):
    (sample,) = series(text, name, **labels)
    return sample.value


def once(directory, *arguments, **vms):
    with ExitStack() as stack:
        for name, vm in vms.items():
            stack.enter_context(serving(vm, directory / name))
        sockets = (f"--qmp={name}" for name in vms)
        result = kvmeter("export", "--once", *sockets, *arguments, cwd=directory)
    assert result.returncode == 0, result.stderr
    return result.stdout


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
        exporter(short_path, "--qmp", "*.qmp", "--qmp", "absent", "--timeout", 4) as url,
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


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(kvmeter("export", "--qmp", "vm", "--port", port), port, "another --port")


def test_promtool_accepts_the_metrics(prometheus_programs, short_path):
    text = once(short_path, vm=SimulatedVm(observed=EVERYTHING))
    argv = [prometheus_programs / "promtool", "check", "metrics"]
    result = subprocess.run(argv, input=text, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    rules = kvmeter("export", "--alert-rules").stdout
    used = set(re.findall(r"kvmeter_\w+|(?<=event=)\"\w+\"", rules)) - {"kvmeter_libvirt_up"}
    assert [name for name in used if name not in text] == []


def rule_test(alerts, clock="hardware", up=1, trapping=0, halt_seconds=0.0, exits=0, **events):
    """An hour of a VM of two vCPUs, at so many events a second, and its alerts by the end."""
    vm = 'instance="host",job="kvm",vm="web"'
    rates = {f'kvm_events_total{{{vm},event="{name}"}}': rate for name, rate in events.items()}
    rates[f'halt_seconds_total{{{vm},phase="wait",clock="{clock}"}}'] = halt_seconds
    rates[f'vcpu_exits_total{{{vm},vcpu="0"}}'] = exits
    levels = {f'vm_info{{{vm},clock="{clock}"}}': 1, f"vcpus{{{vm}}}": 2, f"up{{{vm}}}": up}
    levels |= {f"trapping_vcpus{{{vm}}}": trapping, 'libvirt_up{instance="host"}': up}
    values = {name: f"0+{60 * rate}x60" for name, rate in rates.items()}
    values |= {name: f"{level}+0x60" for name, level in levels.items()}
    firing = [{"labels": f'{{alertname="Kvmeter{name}"}}', "value": 1} for name in alerts.split()]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [{"series": f"kvmeter_{n}", "values": v} for n, v in values.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "1h", "exp_samples": firing}],
    }


def test_promtool_sees_each_rule_fire_and_only_then(prometheus_programs, tmp_path):
    storms = {"io_exits": 9000, "mmio_exits": 9000, "pf_fixed": 9000, "halt_exits": 9000}
    tests = [
        rule_test("", exits=3000, io_exits=100, mmio_exits=10, halt_exits=500, halt_seconds=1.9),
        # Many halts, but long ones: an idle guest with a fast tick.
        rule_test("", halt_exits=2100, halt_seconds=1.9),
        rule_test("", "emulated", exits=10**5, **storms),
        rule_test("ShortHaltStorm", halt_exits=20000, halt_seconds=0.7),
        rule_test("PortStorm", io_exits=4000),
        rule_test("MmioStorm", mmio_exits=4000),
        rule_test("TdpFaultStorm", pf_fixed=9000),
        rule_test("ExitStorm", exits=10**5),
        rule_test("TrapsLeftOn", trapping=1),
        rule_test("VmUnreadable LibvirtUnreachable", up=0),
    ]
    rules = kvmeter("export", "--alert-rules").stdout
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"Kvmeter\w+", str(tests)))
    (tmp_path / "rules.yml").write_text(rules)
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    for arguments in (["check", "rules", "rules.yml"], ["test", "rules", "tests.yml"]):
        argv = [prometheus_programs / "promtool", *arguments]
        result = subprocess.run(argv, cwd=tmp_path, capture_output=True, timeout=PATIENCE)
        assert result.returncode == 0, (result.stdout + result.stderr).decode()


@contextmanager
def prometheus(programs, directory, url):
    """Yields a function from a query to its values by VM."""
    target = {"targets": [urllib.parse.urlsplit(url).netloc]}
    configuration = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "kvm", "static_configs": [target]}],
    }
    (directory / "rules.yml").write_text(kvmeter("export", "--alert-rules").stdout)
    (directory / "prometheus.yml").write_text(json.dumps(configuration))
    log = directory / "prometheus.log"
    argv = [programs / "prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    argv += ["--web.listen-address=127.0.0.1:0"]
    with log.open("w") as file, owned_process(argv, cwd=directory, stderr=file) as process:
        listening = re.compile(r'Listening on" address=(127\.0\.0\.1:[1-9]\d*)')
        wait_until(lambda: listening.search(log.read_text()) or process.poll(), "Prometheus")
        assert process.poll() is None, log.read_text()
        api = f"http://{listening.search(log.read_text())[1]}/api/v1/query?query="

        def query(expression):
            # It answers 503 until it is ready.
            with suppress(urllib.error.HTTPError):
                found = json.loads(get(api + urllib.parse.quote(expression)))["data"]["result"]
                return {each["metric"]["vm"]: float(each["value"][1]) for each in found}

        yield query


def test_a_real_prometheus_scrapes_it(prometheus_programs, short_path):
    with (
        serving(SimulatedVm(seconds=1, frozen=True), short_path / "web"),
        exporter(short_path, "--qmp", "web", "--qmp", "gone") as url,
        prometheus(prometheus_programs, short_path, url) as query,
    ):
        wait_until(lambda: query("kvmeter_up") == {"web": 1, "gone": 0}, "a scrape")
        io_exits = 'kvmeter_reason_exits_total{reason="io"}'
        wait_until(lambda: query(io_exits) == {"web": 2100}, "the counters")
        alerts = 'ALERTS{alertname="KvmeterVmUnreadable"}'
        wait_until(lambda: query(alerts) == {"gone": 1}, "the alert")
