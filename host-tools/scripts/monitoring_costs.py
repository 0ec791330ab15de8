# SPDX-License-Identifier: GPL-2.0-or-later
"""What `make bench` measures of the command itself: how quick and how small stat and export are.

The VMs are simulated, by this process. Exits with status 1 if a target is missed.
"""

import gzip
import http.client
import operator
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import click
import psutil
from kvmeter.cleanup import owned_process, scratch_directory
from kvmeter.counters import names
from kvmeter.errors import KvmeterError
from kvmeter.output.terminal import print_table, print_text
from kvmeter.progress import log, show_progress
from simulated_qemu import SimulatedVm, serving

KVMETER = Path(sys.executable).with_name("kvmeter")
VMS, VCPUS, RUNS = 100, 16, 15
FLEET, FLEET_VCPUS = 1000, 4
# It starts the real virsh, on its test driver, and then answers as it would for a QEMU domain.
_VIRSH = """#!/bin/sh
{virsh} --quiet --readonly --connect=test:///default 'domid test; domstats test' >/dev/null
case "$*" in
*list*) seq -f 'vm%g' {domains} ;;
*dumpxml*) echo "<domain type='kvm' id='1'><uuid>0</uuid></domain>" ;;
*) echo 1 ok; cat {statistics}; echo 1 ;;
esac
"""
_AS_PROMETHEUS = {"Accept": "application/openmetrics-text", "Accept-Encoding": "gzip"}
# Memory goes up and down from one scrape to the next, so compare the medians of this many.
WINDOW = 50
# What was measured, the figure, and the most that it may be.
Target = tuple[str, float, float]


@contextmanager
def simulated_vms(number: int, vcpus: int = VCPUS, packs: bool = True) -> Iterator[str]:
    """With every counter observed, which is the most work. Yields a pattern for their sockets."""
    with ExitStack() as stack:
        directory = stack.enter_context(scratch_directory())
        for index in range(number):
            vm = SimulatedVm(vcpus, observed=frozenset(names.GROUPS), frozen=True, packs=packs)
            stack.enter_context(serving(vm, directory / f"vm{index}"))
        yield f"{directory}/vm*"


@contextmanager
def simulated_libvirt(domains: int) -> Iterator[dict[str, str]]:
    """Yields an environment in which virsh has that many domains."""
    if not (virsh := shutil.which("virsh")):
        raise KvmeterError("virsh is not installed")
    vm = SimulatedVm(observed=frozenset(names.GROUPS))
    lines = (
        f"vcpu.{index}.{name}.sum={int(value)}\n"
        for index in range(FLEET_VCPUS)
        for name, value in vm.statistics(index).items()
        if not isinstance(value, list)
    )
    with scratch_directory() as directory:
        (stats := directory / "statistics").write_text("".join(lines))
        (stand_in := directory / "virsh").touch(0o755)
        stand_in.write_text(_VIRSH.format(virsh=virsh, domains=domains, statistics=stats))
        yield os.environ | {"PATH": f"{directory}:{os.environ['PATH']}"}


def stat_seconds() -> float:
    times = []
    with simulated_vms(1) as pattern:
        for _ in range(RUNS):
            start = time.perf_counter()
            argv = [str(KVMETER), "stat", "--qmp", pattern.replace("*", "0")]
            subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


@dataclass(frozen=True)
class Exporter:
    pid: int
    port: int
    vms: int

    def scrape(self) -> float:
        """Returns the seconds that it took."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        start = time.perf_counter()
        connection.request("GET", "/metrics", headers=_AS_PROMETHEUS)
        packed = connection.getresponse().read()
        seconds = time.perf_counter() - start
        connection.close()
        if (up := len(re.findall(rb"\nkvmeter_up{.*} 1", gzip.decompress(packed)))) != self.vms:
            raise KvmeterError(f"the exporter read {up} of {self.vms} VMs")
        return seconds

    def typical_scrape(self, runs: int) -> list[float]:
        """The medians of its seconds, of the exporter's CPU time, and of this process's."""

        def cpu_seconds() -> tuple[float, float]:
            return sum(psutil.Process(self.pid).cpu_times()[:2]), time.process_time()

        figures = []
        for _ in range(runs):
            before = cpu_seconds()
            figures.append((self.scrape(), *map(operator.sub, cpu_seconds(), before)))
        return list(map(statistics.median, zip(*figures, strict=True)))

    def megabytes(self, field: str) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


@contextmanager
def started(vms: int, *options: str, env: dict[str, str] | None = None) -> Iterator[Exporter]:
    argv = [str(KVMETER), "export", *options, "--port", "0"]
    with owned_process(argv, stderr=subprocess.PIPE, env=env) as process:
        assert process.stderr
        line = process.stderr.readline().decode()
        if not (port := re.search(r":(\d+)/metrics", line)):
            raise KvmeterError("the exporter did not start", line)
        running = Exporter(process.pid, int(port[1]), vms)
        running.scrape()
        yield running


@contextmanager
def exporter(vms: int, vcpus: int = VCPUS, packs: bool = True) -> Iterator[Exporter]:
    with simulated_vms(vms, vcpus, packs) as pattern, started(vms, "--qmp", pattern) as running:
        yield running


def fleet_targets() -> list[Target]:
    # Each simulated VM takes two of this process's descriptors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * FLEET), most))
    with exporter(FLEET, FLEET_VCPUS) as fleet:
        packed, peak = fleet.typical_scrape(RUNS), fleet.megabytes("VmHWM")
    with exporter(FLEET, FLEET_VCPUS, packs=False) as fleet:
        unpacked = fleet.typical_scrape(5)
    with simulated_libvirt(VMS) as env, started(VMS, "--all", env=env) as libvirt:
        through_virsh = libvirt.typical_scrape(5)
    scrapes = {
        f"{FLEET:,} VMs, through x-query-kvmeter-stats": packed,
        f"{FLEET:,} VMs, through query-stats": unpacked,
        f"{VMS} domains, through virsh": through_virsh,
    }
    print_text()
    print_table(
        ["a scrape of", "seconds", "the exporter's CPU", "the simulator's CPU"],
        ([what, *(f"{each:.2f}" for each in seconds)] for what, seconds in scrapes.items()),
    )
    return [
        (f"seconds to scrape {FLEET:,} VMs of {FLEET_VCPUS} vCPUs", packed[0], 2),
        (f"the exporter's peak memory with {FLEET:,} VMs, MB", peak, 150),
        # Prometheus gives up on a scrape after 10 s, unless it is told otherwise.
        (f"seconds to scrape {VMS} domains through virsh", through_virsh[0], 10),
    ]


def exporter_targets(scrapes: int) -> list[Target]:
    with exporter(VMS // 10) as few, exporter(VMS) as many:
        # In turns, so that a busy spell of the machine falls on both.
        pairs = [(few.scrape(), many.scrape()) for _ in range(RUNS)]
        short, long = map(statistics.median, zip(*pairs, strict=True))
        log.info("Scraping %d times, for about %.0f minutes", scrapes, scrapes * long / 60)
        resident = []
        for _ in range(scrapes):
            many.scrape()
            resident.append(many.megabytes("VmRSS"))
        peak = many.megabytes("VmHWM")
    growth = statistics.median(resident[-WINDOW:]) - statistics.median(resident[WINDOW:][:WINDOW])
    return [
        (f"seconds to scrape {VMS} VMs of {VCPUS} vCPUs", long, 1),
        (f"that, over the time for {VMS // 10} VMs", long / short, 10),
        ("the exporter's peak memory, MB", peak, 150),
        (f"its growth over {scrapes:,} scrapes, MB", growth, 2),
    ]


@click.command(help=__doc__)
@click.option("--scrapes", type=click.IntRange(3 * WINDOW), default=1000, show_default=True)
def main(scrapes: int) -> None:
    show_progress()
    try:
        targets = [(f"seconds for stat of {VCPUS} vCPUs", stat_seconds(), 0.3)]
        targets += exporter_targets(scrapes) + fleet_targets()
    except KvmeterError as error:
        sys.exit(f"{error.evidence}\nkvmeter: {error}".strip())
    print_text()
    print_table(
        ["target", "measured", "at most", ""],
        (
            [what, f"{figure:.2f}", f"{most:g}", "met" if figure <= most else "MISSED"]
            for what, figure, most in targets
        ),
    )
    sys.exit(any(figure > most for _, figure, most in targets))


if __name__ == "__main__":
    main()
