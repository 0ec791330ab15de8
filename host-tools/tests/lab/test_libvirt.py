# SPDX-License-Identifier: GPL-2.0-or-later
"""A real libvirtd, which runs a guest of the patched QEMU and KVM in the AMD lab."""

import json
import subprocess
from contextlib import contextmanager

import pytest
from checks import EVENTS_PER_ROUND
from inside_lab import KVMETER_MAIN, kvmeter_in, lab_with_kvmeter, python_argv
from kvmeter.cleanup import scratch_directory
from kvmeter.counters.live import LibvirtVm, NotAcceleratedError
from kvmeter.vm.guest import start_guest
from lab_libvirt import SOCKET, domain_xml, libvirt_files, libvirtd
from manual import Desk, commands_that_need, with_options
from support import PATIENCE, assert_refused, guest_spec, kvmeter, wait_for, wait_until

pytestmark = pytest.mark.xdist_group("libvirt")

# One that a shell, or virsh's own parser, would take apart.
NAME = "-web 1;é"


class Libvirt:
    """Our own virsh and kvmeter reach it through its socket, which is quicker than in the lab."""

    def __init__(self, lab, socket):
        self.lab = lab
        self.uri = f"qemu+unix:///system?socket={socket}"
        self.options = ("--connect", self.uri, "--timeout", PATIENCE)

    def virsh(self, *arguments, text=None):
        argv = ["virsh", "--quiet", "--connect", self.uri, *arguments]
        result = subprocess.run(argv, input=text, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode == 0, result.stderr
        return result.stdout

    @contextmanager
    def paused_domain(self, name, kind="kvm"):
        self.virsh("create", "--paused", "/dev/stdin", text=domain_xml(name, kind))
        try:
            yield f"--domain={name}"
        finally:
            self.virsh("destroy", f"--domain={name}")

    def run_guest(self, domain):
        self.virsh("resume", domain)
        wait_until(lambda: b"SUMMARY" in self.lab.run(["cat", "/tmp/console"]).stdout, "the guest")

    def json(self, *arguments):
        result = kvmeter(*arguments, *self.options, "--format", "json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def is_tainted_by_us(self, domain):
        return "custom monitor" in self.virsh("dominfo", domain)


@pytest.fixture(scope="module")
def libvirt(stack):
    files = libvirt_files(stack)
    with (
        lab_with_kvmeter(stack, "amd", ("virsh", "perf"), files=files, memory_mib=1536) as lab,
        scratch_directory() as directory,
        libvirtd(lab, PATIENCE),
        lab.publish(SOCKET, directory / "libvirt"),
    ):
        yield Libvirt(lab, directory / "libvirt")


def test_a_domain_is_read_untainted_and_can_be_trapped(libvirt):
    with libvirt.paused_domain(NAME) as domain:
        before = libvirt.json("stat", domain)
        assert (before["vm"], before["sources"]) == (NAME, ["libvirt"])
        assert before["vcpus"][0]["counters"]["cr3_writes"] is None
        assert "<kernel>/counts.flat" in LibvirtVm(NAME, libvirt.uri, PATIENCE).configuration().text
        assert not libvirt.is_tainted_by_us(domain)

        state = libvirt.json("trap", "cr3,invpcid,invlpg", domain)
        assert state["vcpus"][0]["effective"]["traps"] == ["cr3", "invpcid", "invlpg"]
        assert libvirt.is_tainted_by_us(domain)
        libvirt.run_guest(domain)

        # The guest's start-up code writes CR3 once.
        expected = {"exit_hypercall": 31, "cr3_writes": EVENTS_PER_ROUND["cr3_writes"] + 1}
        shown = libvirt.virsh("domstats", "--vcpu", domain)
        counters = libvirt.json("stat", "--all")["vcpus"][0]["counters"]
        for name, number in expected.items():
            assert f"vcpu.0.{name}.sum={number}\n" in shown
            assert counters[name] == number
        scraped = kvmeter("export", "--once", "--all", *libvirt.options).stdout
        assert f'kvmeter_reason_exits_total{{reason="hypercall",vm="{NAME}"}} 31.0' in scraped
        assert "kvmeter_libvirt_up 1.0" in scraped

        assert libvirt.json("cpuid", "--mask", "pcid,invpcid", "--reset", domain)["effective"] == [
            "pcid",
            "invpcid",
        ]
        console = ["cat", "/tmp/console"]
        wait_until(lambda: b"pcid=0 invpcid=0" in libvirt.lab.run(console).stdout, "the new boot")
    assert_refused(kvmeter("stat", domain, *libvirt.options), NAME, "failed to get domain")


def test_on_the_same_host_a_domain_can_be_traced(libvirt):
    with libvirt.paused_domain("traced") as domain:
        script = "virsh resume traced; until grep -q SUMMARY /tmp/console; do sleep 0.2; done"
        options = (domain, "--perf", "--timeout", PATIENCE, "--format", "json")
        result = kvmeter_in(libvirt.lab, "stat", *options, "--", "sh", "-c", script)
    assert result.returncode == 0, result.stderr
    shown = json.loads(result.stdout)
    assert (shown["sources"], shown["clock"]) == (["libvirt", "proc", "perf"], "emulated")
    (vcpu,) = shown["vcpus"]
    written = {a["address"]: a["count"] for a in vcpu["accesses"] if a["write"]}
    assert (vcpu["counters"]["exit_hypercall"], written[0x17A]) == (31, 43)


def test_a_domain_is_found_by_its_name_and_any_user_may_read_it(libvirt):
    with libvirt.paused_domain("found, 1"):
        code = f"import os; os.setuid(1); {KVMETER_MAIN}"
        argv = python_argv(code, "stat", "--timeout", PATIENCE, "--format", "json")
        result = libvirt.lab.run(argv, seconds=PATIENCE)
    assert result.status == 0, result.stderr
    shown = json.loads(result.stdout)
    assert (shown["vm"], shown["sources"]) == ("found, 1", ["libvirt", "proc"]), result.stderr
    assert b"Run kvmeter as root to see every VM" in result.stderr


def test_a_hung_domain_and_an_emulated_one_do_not_hide_a_healthy_one(libvirt):
    with (
        libvirt.paused_domain("hung"),
        libvirt.paused_domain("emulated", "qemu"),
        libvirt.paused_domain("healthy"),
    ):
        with pytest.raises(NotAcceleratedError):
            LibvirtVm("emulated", libvirt.uri, PATIENCE).snapshot()
        signal = "kill -$0 $(cat /run/libvirt/qemu/hung.pid)"
        libvirt.lab.run(["sh", "-c", signal, "STOP"])
        options = ("--connect", libvirt.uri, "--timeout", 20, "--format", "json")
        result = kvmeter("stat", "--all", *options)
        libvirt.lab.run(["sh", "-c", signal, "CONT"])
    errors = {line["vm"]: line["error"] for line in map(json.loads, result.stdout.splitlines())}
    assert (result.returncode, list(errors)[-1], errors["healthy"]) == (2, "hung", None)
    assert "does not run on KVM" in errors["emulated"]
    assert "20 s" in errors["hung"]


def test_the_manuals_commands_for_a_running_vm(libvirt, short_path):
    desk = Desk(short_path, short_path / "cache")
    desk.environment["LIBVIRT_DEFAULT_URI"] = libvirt.uri
    # What each that does not end by itself shows once it works.
    endless = {"kvmeter top": "web", "kvmeter export": "Serving", "--count 0": "exits"}
    with (
        libvirt.paused_domain("web") as domain,
        start_guest(libvirt.lab, guest_spec("counts", "stay"), one_boot=False) as guest,
        guest.publish_qmp(short_path / "vm.sock"),
    ):
        libvirt.run_guest(domain)
        wait_for(guest, "SUMMARY")
        for line in commands_that_need("a running VM"):
            line = line.replace("qemu:///system", f"'{libvirt.uri}'")
            line = line.replace("/run/qemu-server/*.qmp", "*.sock")
            line = line.replace("export", "export --port=0")
            until = next((shown for words, shown in endless.items() if words in line), None)
            desk.check(with_options(line, f"--timeout={PATIENCE}"), until=until)
