# SPDX-License-Identifier: GPL-2.0-or-later
"""Finding VMs, and their CPU contention. Small programs stand in for them, with a file for a vCPU.

tests/lab/test_whole_host.py has the real thing.
"""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack

import psutil
import pytest
from kvmeter.counters.live import Selection, Snapshot
from kvmeter.counters.snapshot import VcpuCounters
from kvmeter.counters.sources import proc, processes
from kvmeter.hosts.info import UNKNOWN_HOST
from support import assert_refused, kvmeter

UUID = "4c0a7f3e-6f5b-4c53-9d0e-0123456789ab"
LIBVIRT = f"-name guest=db,,1,debug-threads=on -uuid {UUID} -chardev socket,id=charmonitor,fd=9"


@pytest.fixture
def start(short_path, monkeypatch):
    """Only what this starts can be seen. Its thread is named as in Cloud Hypervisor."""
    pids = [1]
    monkeypatch.setattr(psutil, "pids", lambda: pids)
    monkeypatch.setattr(processes, "_VCPU_FILE", re.compile(r".*/kvm-vcpu:(\d+)"))
    real = processes.LocalProcess.vcpu_ids
    monkeypatch.setattr(processes.LocalProcess, "vcpu_ids", lambda p: real(p) if p.pid > 1 else [])
    (program := short_path / "vcpu0").symlink_to(shutil.which("sh"))
    # There is no virsh on this path.
    monkeypatch.setenv("PATH", str(short_path))
    monkeypatch.chdir(short_path)

    def start(command, kvm=True, holds=()):
        name, *options = command.split(" ")
        with (short_path / ("kvm-vcpu:0" if kvm else "file")).open("w") as file:
            argv = [name, "-c", "echo; read -r line", *options]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            child = subprocess.Popen(argv, 0, program, pass_fds=(file.fileno(), *holds), **pipes)
        stack.enter_context(child).stdout.readline()
        pids.append(child.pid)
        return child.pid

    with ExitStack() as stack:
        yield start


def selected(**routes):
    return [vm.name for vm in Selection(**routes).vms()]


def test_each_vm_has_the_name_that_its_owner_knows(start):
    start(f"/usr/bin/qemu-system-x86_64 {LIBVIRT}")
    proxmox = start("/usr/bin/kvm -id 100 -name web,debug-threads=on")
    start("qemu-system-x86_64 --name plain")
    start("firecracker --id small")
    unnamed = start("/opt/my-vmm")
    start("qemu-system-x86_64 -name emulated", kvm=False)
    start("editor -name notes", kvm=False)
    names = ["db,1", "100 (web)", "plain", "small", f"my-vmm (pid {unnamed})"]
    assert selected(everything=True) == names
    for word in ("100", "web", str(proxmox)):
        assert selected(names=[word]) == ["100 (web)"]
    assert_refused(kvmeter("stat", "emulated"), "does not run on KVM")
    assert_refused(kvmeter("stat", "wbe"), "no running VM is called 'wbe'", "100 (web)")

    result = kvmeter("stat", "--interval", 0.01, "--format", "json")
    shown = {line["vm"]: line for line in map(json.loads, result.stdout.splitlines())}
    assert (result.returncode, set(shown)) == (0, set(names))
    counters = shown["plain"]["vcpus"][0]["counters"]
    assert (shown["plain"]["sources"], counters["exit_io"]) == (["proc"], None)
    assert counters["run_delay_ns"] is not None
    assert "needs virsh" in shown["db,1"]["warnings"][0]


def test_a_second_vm_cannot_take_a_name(start):
    first, second = (start("qemu-system-x86_64 -name web") for _ in range(2))
    assert selected(everything=True) == ["web", f"web (pid {second})"]
    assert_refused(kvmeter("stat", "web"), f"{first}, {second}")


def test_a_vm_that_two_routes_reach_appears_once_and_no_socket_is_taken(start):
    with socket.socket(socket.AF_UNIX) as one, socket.socket(socket.AF_UNIX) as two:
        for listener, name in ((one, "a.qmp"), (two, "b.qmp")):
            listener.bind(name)
            listener.listen()
        command = f"qemu-system-x86_64 {LIBVIRT} -qmp unix:a.qmp,server=on"
        pid = start(command, holds=(one.fileno(), two.fileno()))
        assert kvmeter("stat").returncode == 0
        one.setblocking(False)
        with pytest.raises(BlockingIOError):
            one.accept()
    assert selected(sockets=["*.qmp"], pids=[pid], names=["db,1"], domains=[UUID]) == ["a.qmp"]
    assert selected(pids=[pid], domains=["db,1", UUID]) == ["db,1"]
    assert len(selected(pids=[pid], domains=["db,1"], uri="qemu+ssh://elsewhere/system")) == 2


@pytest.mark.parametrize(
    "command", ["stat", "doctor --interval 0.01 --format json", "export --once"]
)
def test_no_rights_is_not_taken_for_no_vms(start, monkeypatch, command):
    start("editor", kvm=False)
    assert_refused(kvmeter(*command.split()), "no running VM was found on this machine")
    monkeypatch.setattr(processes.LocalProcess, "vcpu_ids", lambda _: None)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert_refused(kvmeter(*command.split()), "Run kvmeter as root")
    start("qemu-system-x86_64 -name web")
    result = kvmeter(
        *command.split(),
    )
    assert "web" in result.stdout
    assert "Run kvmeter as root" in result.stderr


@pytest.mark.parametrize(
    ("version", "line", "key"),
    [
        ("", "0::/vm/vcpu", "throttled_usec {}"),
        ("cpu", "3:cpu,cpuacct:/vm/vcpu", "throttled_time {}000"),
    ],
)
def test_every_quota_above_a_vcpu_counts_once(tmp_path, monkeypatch, version, line, key):
    for thread in (1, 2):
        (task := tmp_path / f"7/task/{thread}").mkdir(parents=True)
        (task / "schedstat").write_text(f"500 {thread}0 3\n")
        (task / "cgroup").write_text(f"9:cpuset:/other\n{line}{thread}\n")
    for group, microseconds in {"vm": 60, "vm/vcpu1": 5, "vm/vcpu2": 0, "other": 999}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "cpu.stat").write_text(f"nr_throttled 1\n{key.format(microseconds)}\n")
    monkeypatch.setattr(proc, "_PROC", str(tmp_path))
    monkeypatch.setattr(proc, "_cgroup_mount", lambda: (version, str(tmp_path)))
    bare = Snapshot(UNKNOWN_HOST, (VcpuCounters(0, {}), VcpuCounters(1, {})), "1", 0)
    qemu = processes.LocalProcess(7, ("qemu",), {1: 0, 2: 1})
    read = proc.with_contention(bare, proc.contention_of(qemu))
    assert read.vcpus[0].stats == {"cpu_ns": 500, "run_delay_ns": 10, "throttled_ns": 35_000}
    assert (read.total("throttled_ns"), read.total("run_delay_ns")) == (65_000, 30)

    moved = VcpuCounters(0, {"cpu_ns": 600, "throttled_ns": 0}).since(read.vcpus[0])
    assert (moved.counter("cpu_ns"), moved.counter("throttled_ns")) == (100, None)


def busy_vcpu(at_ms, cpu_ms, wait_ms, scheduler_read_at_ms):
    stats = {"cpu_ns": cpu_ms * 10**6, "run_delay_ns": wait_ms * 10**6}
    vcpu = VcpuCounters(0, stats, contention_at_ns=scheduler_read_at_ms * 10**6)
    return Snapshot(UNKNOWN_HOST, (vcpu,), "1", at_ms * 10**6)


@pytest.mark.parametrize(
    "later",
    [
        pytest.param(busy_vcpu(2000, 720, 480, 2200), id="the scheduler is read late"),
        pytest.param(busy_vcpu(2000, 600, 5000, 2000), id="a long wait ends"),
    ],
)
def test_running_and_waiting_take_no_more_than_all_the_time(later):
    delta = later.since(busy_vcpu(1000, 0, 0, 1000))
    assert (delta.rate("cpu_ns"), delta.rate("run_delay_ns")) == (0.6e9, 0.4e9)
