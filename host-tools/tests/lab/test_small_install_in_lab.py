# SPDX-License-Identifier: GPL-2.0-or-later
"""Both small forms on a stock host with systemd, Python and libbpf, and nothing else of ours."""

import json
import platform
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import small_install
from bpf_checks import attached_programs, check_the_exporter, metrics, scrape, tiny_vm, tiny_vmm
from debian_kernel import as_debian_host, under_systemd
from kvmeter.build.distribution.debian_kernel import debian_kernel
from kvmeter.build.portable import LAB_PACKAGES, PYTHON, lab_files
from kvmeter.hosts.kvm import KvmChoice
from kvmeter.hosts.lab import boot_lab
from kvmeter.hosts.lab_image import debian_lab
from kvmeter.vm.guest import start_guest
from scraping import series, value
from small_install import UNIT
from support import PATIENCE, guest_spec, wait_for

# It is a part of libc6 that nothing else in the lab links to.
LIBPTHREAD = Path("/lib/x86_64-linux-gnu/libpthread.so.0")


def python_in_usr():
    """This Python may be in a home directory, which the service cannot see."""
    ours = (LAB_PACKAGES, "/usr/local/bin/kvmeter")
    files = {place: path for place, path in lab_files().items() if not place.startswith(ours)}
    files |= {str(path): path for path in Path(sys.base_prefix).glob("lib/libpython3.*.so.*")}
    moved = {place.replace(sys.base_prefix, "/usr", 1): path for place, path in files.items()}
    return moved | {"usr/bin/python3": PYTHON, str(LIBPTHREAD): LIBPTHREAD}


def check_the_one_file(lab):
    with tiny_vm(lab, 2):
        script = "kill -USR1 $(cat /tmp/vm2); sleep 1"
        argv = ["/root/kvmeter.pyz", "stat", "--format=json", "--", "sh", "-c", script]
        result = lab.run(argv, seconds=PATIENCE)
    assert result.status == 0, result.stderr
    assert [vcpu["counters"]["exit_cpuid"] for vcpu in json.loads(result.stdout)["vcpus"]] == [1, 2]


def service_property(lab, name):
    return lab.output("systemctl", "show", "--value", "--property", name, UNIT).strip()


def journal(lab):
    return lab.output("journalctl", "--unit", UNIT)


def wait_for_the_service(lab, starts):
    """It follows the journal, since to ask again and again would slow the service's start."""
    follow = f"journalctl --unit {UNIT} --follow --lines all"
    script = f"{{ {follow} & }} | grep -m {starts} -E 'Serving|Failed'"
    news = lab.run(["sh", "-c", script], seconds=PATIENCE).text
    assert news.count("Serving") == starts, journal(lab)


def check_the_service(lab):
    """The VM is another user's, as it is under libvirt, so the service needs its capabilities."""
    assert service_property(lab, "ActiveState") == "inactive"
    options = f'OPTIONS="--timing --timeout {PATIENCE}"'
    lab.output("sh", "-c", f"echo '{options}' >/etc/default/kvmeter-exporter")
    lab.output("systemctl", "enable", "--now", UNIT)
    wait_for_the_service(lab, 1)
    spec = guest_spec("counts", "stay", qemu_options=("-run-with", "user=65534:65534"))
    with start_guest(lab, spec, paused=True) as guest:
        assert scrape(lab) == [0], journal(lab)
        guest.qmp.execute("cont")
        wait_for(guest, "SUMMARY")
        text = metrics(lab)
    assert value(text, "reason_exits_total", reason="hypercall") == 31
    assert value(text, "reason_seconds_total", reason="hypercall") > 0
    assert value(text, "cpu_seconds_total") > 0
    assert series(text, "vm_info", source="stats-fd")

    process = f"/proc/{service_property(lab, 'MainPID')}"
    confinement = lab.output("cat", f"{process}/status", f"{process}/mounts")
    assert "Seccomp:\t2" in confinement
    assert "CapEff:\t000000c000280004" in confinement
    assert re.search(r"^\S+ / \S+ ro,", confinement, re.M), confinement

    # An upgrade restarts it.
    lab.output("dpkg", "--install", "/root/kvmeter.deb")
    wait_for_the_service(lab, 2)
    lab.output("dpkg", "--remove", "kvmeter")
    assert (service_property(lab, "ActiveState"), attached_programs(lab)) == ("inactive", 0)
    assert UNIT not in lab.output("find", "/etc/systemd")


@pytest.mark.slow
def test_both_forms_in_a_lab(stack, tmp_path):
    one_file, package = small_install.build(tmp_path)
    kernel = debian_kernel("6.12")
    files = python_in_usr() | {"bin/tiny-vmm": tiny_vmm()}
    files |= {"root/kvmeter.pyz": one_file, "root/kvmeter.deb": package}
    spec = under_systemd(replace(debian_lab(stack, "amd", kernel), files=files), tmp_path)
    spec = as_debian_host(spec, kernel, tmp_path, python3=platform.python_version(), libbpf1="1")
    with boot_lab(spec, KvmChoice("stock")) as lab:
        check_the_one_file(lab)
        lab.output("dpkg", "--install", "/root/kvmeter.deb")
        check_the_exporter(lab, "/usr/bin/kvmeter")
        check_the_service(lab)
