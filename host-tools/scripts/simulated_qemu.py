# SPDX-License-Identifier: GPL-2.0-or-later
"""A QMP server that answers as a QEMU with a busy guest would, for benchmarks and tests."""

import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvmeter.counters import names
from kvmeter.counters.snapshot import CONTENTION

# What vCPU 0 does in a second. vCPU n does n + 1 times as much.
EXITS_PER_SECOND = {"io": 700, "hlt": 200, "cpuid": 100}
NS_PER_EXIT = {"io": 5000, "hlt": 1000, "cpuid": 50000}
CR3_WRITES_PER_SECOND = 30
# No process has such a thread, so the VM is on an unknown host.
_NO_THREAD = 2**30
# So that a reply is as long as a real one, with Linux 6.12's 45 statistics.
_OTHER_STOCK_STATISTICS = 27
_BUCKETS = 32


@dataclass
class SimulatedVm:
    """Change its fields at will. A second passes on its clock whenever its statistics are read."""

    vcpus: int = 2
    patched: bool = True
    # It has x-query-kvmeter-stats, as our QEMU does, and an earlier one or a stock one does not.
    packs: bool = False
    version: tuple[int, int] = (10, 0)
    on_kvm: bool = True
    in_lab: bool = False
    observed: frozenset[str] = frozenset()
    # It also gives the counters that really come from the host's scheduler.
    contended: bool = False
    # It takes connections, and says nothing.
    silent: bool = False
    # It says nothing to this many of its first clients.
    silent_connections: int = 0
    # Its counters stand still, which makes it cheap to serve.
    frozen: bool = False
    # How long it takes to greet a client.
    delay: float = 0
    seconds: int = 1000
    boots: int = 1
    more_statistics: dict[str, Any] = field(default_factory=dict)
    connections: int = 0
    _frozen_replies: dict[str, bytes] = field(default_factory=dict)

    def restart(self) -> None:
        self.boots, self.seconds = self.boots + 1, 0

    def statistics(self, index: int) -> dict[str, Any]:
        scale = self.seconds * (index + 1)
        exits = {reason: number * scale for reason, number in EXITS_PER_SECOND.items()}
        stats: dict[str, Any] = dict.fromkeys(names.STOCK_EXITS, 0)
        stats |= {f"statistic_{number}": scale for number in range(_OTHER_STOCK_STATISTICS)}
        stats |= {f"halt_{n}_hist": [0] * _BUCKETS for n in ("poll_success", "poll_fail", "wait")}
        stats |= {"exits": sum(exits.values()), "io_exits": exits["io"], "halt_exits": exits["hlt"]}
        stats |= {"halt_wait_ns": self.seconds * 10**8, "blocking": False, "pf_fixed": 0}
        if self.contended:
            stats |= dict.fromkeys(CONTENTION, self.seconds * 10**8)
        if self.patched:
            stats |= {n: [0] * _BUCKETS if n.endswith("_hist") else 0 for n in names.ALL}
            stats |= {f"exit_{reason}": number for reason, number in exits.items()}
            stats |= {f"exit_{r}_ns": number * NS_PER_EXIT[r] for r, number in exits.items()}
            stats |= dict.fromkeys(
                ("cr3_writes", "cr3_writes_flush"), CR3_WRITES_PER_SECOND * scale
            )
            stats |= {"trapping": "cr3" in self.observed, "trap_budget": 0}
            for group in names.GROUPS:
                stats[f"observed_{group}"] = group in self.observed
                stats[f"observed_{group}_changes"] = 0
        return stats | self.more_statistics

    def _packed(self) -> dict[str, Any]:
        def values(stat: Any) -> list[int]:
            return stat if isinstance(stat, list) else [int(stat)]

        columns, first = [], 0
        for name, stat in self.statistics(0).items():
            size, boolean = len(values(stat)), isinstance(stat, bool)
            columns.append({"name": name, "first": first, "size": size, "boolean": boolean})
            first += size
        vcpus = [
            {"index": n, "values": [v for s in self.statistics(n).values() for v in values(s)]}
            for n in range(self.vcpus)
        ]
        clock = self.seconds * 10**9
        return {"columns": columns, "vcpus": vcpus, "epoch": self.boots, "clock-ns": clock}

    def _answer(self, command: str) -> object:
        paths = dict(enumerate(f"/machine/unattached/device[{n}]" for n in range(self.vcpus)))
        match command:
            case "qmp_capabilities":
                return {}
            case "x-kvmeter-set" if self.patched:
                return {}
            case "query-kvm":
                return {"enabled": self.on_kvm, "present": True}
            case "query-chardev":
                return [{"label": "kvmeter-lab-amd"}] * self.in_lab
            case "query-cpus-fast":
                thread = _NO_THREAD + 1000 * self.boots
                return [
                    {"cpu-index": n, "qom-path": path, "thread-id": thread + n}
                    for n, path in paths.items()
                ]
            case "x-query-kvmeter" if self.patched and self.on_kvm:
                off = {"traps": [], "budget": 0, "timing": False}
                switches = {"wanted": off, "effective": off, "observed": []}
                return {
                    "epoch": self.boots,
                    "clock-ns": self.seconds * 10**9,
                    "vcpus": [{"index": n, "qom-path": p} | switches for n, p in paths.items()],
                    "cpuid-mask": {"effective": [], "warnings": [], "features": []},
                }
            case "x-query-kvmeter-stats" if self.packs:
                self.seconds += not self.frozen
                return self._packed()
            case "query-stats" if self.version >= (7, 1):
                self.seconds += not self.frozen
                return [
                    {
                        "provider": "kvm",
                        "qom-path": path,
                        "stats": [{"name": k, "value": v} for k, v in self.statistics(n).items()],
                    }
                    for n, path in paths.items()
                    if self.on_kvm
                ]
        return None

    def _reply(self, command: str) -> bytes:
        if reply := self._frozen_replies.get(command):
            return reply
        if (answer := self._answer(command)) is None:
            return b'"error": {"class": "CommandNotFound", "desc": "unknown"}'
        reply = b'"return": ' + json.dumps(answer).encode()
        if self.frozen:
            self._frozen_replies[command] = reply
        return reply

    def talk(self, connection: socket.socket) -> None:
        self.connections += 1
        version = {"qemu": dict(zip(("major", "minor"), self.version, strict=True))}
        greeting = json.dumps({"QMP": {"version": version, "capabilities": []}})
        time.sleep(self.delay)
        if not self.silent and self.connections > self.silent_connections:
            connection.sendall(greeting.encode() + b"\r\n")
        while data := connection.recv(4096):
            request = json.loads(data)
            label = f'"id": {json.dumps(request["id"])}, ' if "id" in request else ""
            connection.sendall(b"{%s%s}\r\n" % (label.encode(), self._reply(request["execute"])))


@contextmanager
def serving(vm: SimulatedVm, path: Path) -> Iterator[SimulatedVm]:
    """Like QEMU, it takes one client at a time, and removes its socket when it stops."""

    def serve() -> None:
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with connection, suppress(OSError):
                    vm.talk(connection)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        # As short a queue as QEMU's.
        listener.listen(1)
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield vm
        finally:
            path.unlink()
            listener.shutdown(socket.SHUT_RDWR)
