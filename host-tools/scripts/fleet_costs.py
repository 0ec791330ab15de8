# SPDX-License-Identifier: GPL-2.0-or-later
"""What `make bench` measures of a scrape of real VMs: through BPF, and through a real libvirtd.

The lab runs Debian's kernel, and its clock counts instructions. Exits with status 1 if the
exporter takes too much memory.
"""

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from kvmeter.build.portable import lab_files
from kvmeter.build.programs import build_programs
from kvmeter.errors import KvmeterError
from kvmeter.hosts.alongside import alongside
from kvmeter.hosts.choose import HostChoice
from kvmeter.hosts.kinds import AMD_ICOUNT_LAB
from kvmeter.hosts.lab import Lab, boot_lab
from kvmeter.output.terminal import print_table, print_text
from kvmeter.progress import log, show_progress
from lab_libvirt import domain_xml, libvirt_files, libvirtd
from observer_costs import SECONDS, print_targets

VMS, VCPUS, DOMAINS = 100, 4, 12
# /proc/stat counts in ticks of 10 ms, and each instruction takes one nanosecond.
_MILLIONS_PER_TICK = 10
_RUN_VMS = f"""
: >/tmp/vms; kill -USR1 $(pidof tiny-vmm)
until [ $(grep -c ran /tmp/vms) = {VMS} ]; do sleep 1; done
"""
_WITH_VMS = f"""
for n in $(seq {VMS}); do tiny-vmm {VCPUS} >>/tmp/vms & done
until [ $(grep -c ready /tmp/vms) = {VMS} ]; do sleep 1; done
{_RUN_VMS}
"$@"
kill $(pidof tiny-vmm); wait
"""
_SCRAPE = "wget -q -O /tmp/metrics http://127.0.0.1:19177/metrics"


@dataclass(frozen=True)
class Scrape:
    what: str
    million_instructions_per_vm: float
    megabytes: float


def busy_ticks(lab: Lab) -> int:
    user, nice, system = lab.output("head", "-1", "/proc/stat").split()[1:4]
    return int(user) + int(nice) + int(system)


@contextmanager
def exporter(lab: Lab, options: str) -> Iterator[None]:
    """It has been scraped once, so it is attached and knows its VMs."""
    log.info("Scraping with %s", options)
    script = f"echo $$ >/tmp/exporter; exec kvmeter export --timeout {SECONDS} {options}"
    with lab.start(["sh", "-c", script], PurePosixPath("/")):
        lab.output("sh", "-c", f"until {_SCRAPE}; do sleep 1; done")
        yield


def scrape(lab: Lab, what: str, vms: int, line_of_each: str) -> Scrape:
    before = busy_ticks(lab)
    lab.output("sh", "-c", _SCRAPE)
    ticks = busy_ticks(lab) - before
    if int(lab.run(["grep", "-c", line_of_each, "/tmp/metrics"]).text) != vms:
        raise KvmeterError(f"not all of {what} have a line like {line_of_each}")
    status = lab.output("sh", "-c", "cat /proc/$(cat /tmp/exporter)/status")
    kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return Scrape(what, ticks * _MILLIONS_PER_TICK / vms, kibibytes * 1024 / 1e6)


def through_bpf(lab: Lab) -> Iterator[Scrape]:
    # Each time it runs, vCPU n of a tiny VM executes CPUID n + 1 times.
    counted = f'reason_exits_total.*"cpuid".* {sum(range(VCPUS + 1))}.0$'
    lines = {"--no-bpf": "^kvmeter_cpu_seconds", "--bpf": counted, "--timing": counted}
    with lab.workspace() as directory, alongside(lab, directory, ["sh", "-ec", _WITH_VMS, "sh"]):
        for option, line in lines.items():
            with exporter(lab, option):
                lab.output("sh", "-c", _RUN_VMS)
                yield scrape(lab, f"{VMS} VMs of {VCPUS} vCPUs, {option}", VMS, line)


def through_libvirt(lab: Lab) -> Iterator[Scrape]:
    with libvirtd(lab, SECONDS):
        for number in range(DOMAINS):
            script = 'echo "$0" >/tmp/domain.xml; virsh create --paused /tmp/domain.xml'
            lab.output("sh", "-c", script, domain_xml(f"vm{number}"))
        for options, source in (("--no-bpf --all", "libvirt"), ("--no-bpf", "stats-fd")):
            with exporter(lab, options):
                yield scrape(lab, f"{DOMAINS} domains, {options}", DOMAINS, f'source="{source}"')


def scrapes() -> list[Scrape]:
    choice = HostChoice(host=AMD_ICOUNT_LAB.name).with_debian_kernel("6.12")
    if not (virsh := shutil.which("virsh")):
        raise KvmeterError("virsh is not installed")
    tiny_vmm = build_programs("observers", Path(__file__).with_name("observers")) / "tiny-vmm"
    files, programs = lab_files() | libvirt_files(choice.stack), (tiny_vmm, Path(virsh))
    spec = replace(choice.lab_spec(), programs=programs, files=files, memory_mib=2048)
    with boot_lab(spec, choice.kvm) as lab:
        lab.patience = SECONDS
        print_text(f"\nHost: {lab.info.description}, Linux {lab.output('uname', '-r').strip()}")
        lab.output("ip", "link", "set", "lo", "up")
        return [*through_bpf(lab), *through_libvirt(lab)]


if __name__ == "__main__":
    show_progress()
    try:
        found = scrapes()
    except KvmeterError as error:
        sys.exit(f"{error.evidence}\nkvmeter: {error}".strip())
    print_table(
        ["a scrape of", "million instructions for each VM", "the exporter's peak memory"],
        ([s.what, f"{s.million_instructions_per_vm:.1f}", f"{s.megabytes:.0f} MB"] for s in found),
    )
    peak = max(each.megabytes for each in found)
    sys.exit(0 if print_targets([("the exporter's peak memory, MB", peak, 150)]) else 1)
