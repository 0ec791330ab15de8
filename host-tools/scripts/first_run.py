# SPDX-License-Identifier: GPL-2.0-or-later
"""What `make run` shows: the system calls of a Linux guest, counted with and without PTI."""

import sys

from kvmeter.counters.counting import count
from kvmeter.errors import KvmeterError
from kvmeter.hosts.choose import HostChoice, open_host
from kvmeter.progress import log, show_progress
from kvmeter.report.counters_table import print_vcpus
from kvmeter.report.terminal import print_table, print_text
from kvmeter.vm.image import own_guest
from kvmeter.vm.spec import GuestSpec

CALLS = 10_000


def compare_pti() -> None:
    choice = HostChoice()
    kernel, initrd = own_guest(choice.stack, "linux")
    rows = []
    with open_host(choice) as host:
        for pti in ("on", "off"):
            log.info("Booting Linux with pti=%s", pti)
            append = f"quiet pti={pti} -- kvmeter-region getppid workload getppid {CALLS}"
            spec = GuestSpec(kernel, initrd, append, traps=("cr3", "invpcid"), regions=True)
            run = count(host, spec)
            if run.exit_code != 0 or f"pti={int(pti == 'on')}" not in run.console:
                raise KvmeterError(f"the guest did not run with pti={pti}", run.console)
            (region,) = run.regions.complete
            print_text(
                f"\nLinux with pti={pti}, {CALLS:,} getppid calls, on {host.info.description}"
            )
            print_vcpus(region.vcpus, host.info)
            writes = region.marked.counter("cr3_writes")
            assert writes is not None
            rows.append([pti, f"{CALLS:,}", f"{writes:,}", f"{writes / CALLS:.2f}"])
    print_text()
    print_table(["PTI", "system calls", "CR3 writes", "CR3 writes per system call"], rows)


if __name__ == "__main__":
    show_progress()
    try:
        compare_pti()
    except KvmeterError as error:
        sys.exit(f"{error.evidence}\nkvmeter: {error}".strip())
