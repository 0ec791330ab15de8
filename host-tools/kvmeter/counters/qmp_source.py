# SPDX-License-Identifier: GPL-2.0-or-later
"""Read counters over QMP, from a patched or a stock QEMU on a patched or a stock KVM."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvmeter.counters.snapshot import Region, Regions, Snapshot, Value, VcpuCounters
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import UNKNOWN_HOST, HostInfo, marked_lab, this_machine
from kvmeter.vm import control
from kvmeter.vm.qmp import NoSuchCommandError, Qmp, RefusedError

# A lab that has greeted us is alive, and may be this much slower than hardware.
_LAB_SLOWDOWN = 12
_QEMU_PROGRAM = re.compile(rb"(^|/)(qemu[^/]*|kvm)$")


def _values(stats: Iterable[Mapping[str, Any]], reverse: bool = False) -> dict[str, Value]:
    return {
        stat["name"]: stat["value"][::-1]
        if reverse and isinstance(stat["value"], list)
        else stat["value"]
        for stat in stats
    }


class QmpSource:
    def __init__(self, qmp: Qmp, host: HostInfo | None = None) -> None:
        self._qmp = qmp
        self._patched = True
        lab = None if host else self._marked_lab()
        if lab:
            qmp.seconds *= _LAB_SLOWDOWN
        self._is_local = not lab and self._vcpus_are_here()
        self.host = host or lab or (this_machine() if self._is_local else UNKNOWN_HOST)

    def _marked_lab(self) -> HostInfo | None:
        with suppress(RefusedError):
            return marked_lab(" ".join(c["label"] for c in self._qmp.execute("query-chardev")))
        return None

    def _vcpus_are_here(self) -> bool:
        """A socket may lead anywhere, through ssh or socat. A vCPU's thread is where KVM is."""
        for cpu in self._qmp.execute("query-cpus-fast")[:1]:
            with suppress(OSError):
                program = Path(f"/proc/{cpu['thread-id']}/cmdline").read_bytes().split(b"\0")[0]
                return bool(_QEMU_PROGRAM.search(program))
        return False

    def _query(self) -> dict[str, Any] | None:
        if self._patched:
            try:
                return control.query(self._qmp)
            except RefusedError:
                self._patched = False
        return None

    def _stats(self) -> dict[str, dict[str, Value]]:
        arguments = {"target": "vcpu", "providers": [{"provider": "kvm"}]}
        try:
            results = self._qmp.execute("query-stats", arguments)
        except NoSuchCommandError:
            raise KvmeterError(
                f"the QEMU at {self._qmp.name} has no query-stats: that needs 7.1 or newer"
            ) from None
        if not results:
            raise KvmeterError(
                f"the VM at {self._qmp.name} has no KVM statistics: "
                "it does not run on KVM, or its host's kernel is older than 5.14"
            )
        # Stock QEMU returns each histogram last bucket first.
        return {r["qom-path"]: _values(r["stats"], reverse=not self._patched) for r in results}

    def snapshot(self) -> Snapshot:
        before = self._query()
        stats = self._stats()
        if before and (after := self._query()):
            if after["epoch"] != before["epoch"]:
                return self.snapshot()
            indexes = {vcpu["qom-path"]: vcpu["index"] for vcpu in after["vcpus"]}
            epoch, timestamp = str(after["epoch"]), (before["clock-ns"] + after["clock-ns"]) // 2
        else:
            timestamp = time.monotonic_ns() if self._is_local else None
            cpus = self._qmp.execute("query-cpus-fast")
            indexes = {cpu["qom-path"]: cpu["cpu-index"] for cpu in cpus}
            epoch = f"thread-{cpus[0]['thread-id']}"
        vcpus = (VcpuCounters(i, stats[path]) for path, i in indexes.items() if path in stats)
        return Snapshot(self.host, tuple(sorted(vcpus, key=lambda v: v.index)), epoch, timestamp)

    def regions(self) -> Regions:
        reply = self._qmp.execute("x-query-kvmeter-regions")
        complete = tuple(
            Region(
                region["name"],
                region["vcpu"],
                str(region["epoch"]),
                region["passes"],
                tuple(
                    VcpuCounters(vcpu["index"], _values(vcpu["stats"]), vcpu["exact"])
                    for vcpu in region["vcpus"]
                ),
            )
            for region in reply["regions"]
        )
        return Regions(complete, reply["open"], reply["dropped"])
