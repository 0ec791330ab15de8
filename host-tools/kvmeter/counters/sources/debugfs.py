# SPDX-License-Identifier: GPL-2.0-or-later
"""A VM under any VMM, through the files that the patched KVM gives each vCPU in debugfs."""

import errno
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvmeter.counters.running_vm import NoStatisticsError
from kvmeter.counters.snapshot import Snapshot, VcpuCounters
from kvmeter.counters.sources.binary_stats import columns_of, named_values, row_of
from kvmeter.counters.sources.processes import (
    KVM_DEBUGFS,
    LocalProcess,
    vcpus_in_debugfs,
    vms_in_debugfs,
)
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline
from kvmeter.hosts.info import this_machine
from kvmeter.progress import log
from kvmeter.vm.names import EVENTS
from kvmeter.vm.qmp import RefusedError

# The same patch adds this and the files, but any user can see this.
TRAPS_PARAMETER = Path("/sys/module/kvm/parameters/traps")
_APPLY_SECONDS = 1


def vcpu_directories(process: LocalProcess) -> list[Path]:
    if not TRAPS_PARAMETER.exists():
        raise NoStatisticsError("the host's KVM lacks the kvmeter patches, or has an older release")
    try:
        found = vms_in_debugfs(set(process.threads()))
    except PermissionError:
        raise NoStatisticsError(f"only root may look into {KVM_DEBUGFS}") from None
    except FileNotFoundError:
        raise NoStatisticsError(f"debugfs is not mounted at {KVM_DEBUGFS.parent}") from None
    if len(found) != 1:
        raise NoStatisticsError(f"KVM has {len(found) or 'no'} VMs for pid {process.pid}")
    return vcpus_in_debugfs(found[0])


class DebugfsMonitor:
    """Answers the two QMP commands for traps and timing, as the patched QEMU would."""

    def __init__(self, process: LocalProcess, name: str, seconds: float) -> None:
        self.name, self.seconds = name, seconds
        self._vcpus = vcpu_directories(process)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise RefusedError(
                f"{self.name}: only root may do this, and not if the kernel is in lockdown"
            ) from None
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                raise RefusedError(
                    f"{self.name}: a protected guest cannot be trapped or timed"
                ) from None
            raise KvmeterError(f"{self.name}: {error.strerror}; has the VM ended?") from None

    def snapshot(self) -> Snapshot:
        with self._explained():
            # A VMM may replace its VM with one of the same name.
            epoch = f"debugfs-{self._vcpus[0].parent.stat().st_ino}"
            files = [(vcpu / "kvmeter_stats").read_bytes() for vcpu in self._vcpus]
        now, columns = time.monotonic_ns(), columns_of(files[0])
        vcpus = (VcpuCounters(i, named_values(columns, row_of(f))) for i, f in enumerate(files))
        return Snapshot(
            this_machine(), tuple(vcpus), epoch, now, sources=("debugfs",), read_at_ns=now
        )

    def _switches(self, index: int) -> dict[str, str]:
        words = (self._vcpus[index] / "kvmeter_switches").read_text().split()
        return dict(word.split("=") for word in words)

    def _query(self) -> Iterator[dict[str, Any]]:
        for vcpu in self.snapshot().vcpus:
            switches = self._switches(vcpu.index)
            # A pending change counts as made, since the guest cannot run before it is.
            state = {
                "traps": [event for event in EVENTS if event in switches["traps"].split(",")],
                "budget": int(switches["budget"]),
                "timing": switches["timing"] == "1",
            }
            observed = [event for event in EVENTS if vcpu.stats[f"observed_{event}"]]
            yield {"index": vcpu.index, "wanted": state, "effective": state, "observed": observed}

    def _set(self, arguments: Mapping[str, Any]) -> None:
        chosen = arguments.get("vcpus", range(len(self._vcpus)))
        if max(chosen) >= len(self._vcpus):
            raise RefusedError(f"{self.name}: there is no vCPU {max(chosen)}")
        words = [f"{key}={int(arguments[key])}" for key in ("budget", "timing") if key in arguments]
        if "traps" in arguments:
            words.append(f"traps={','.join(arguments['traps'])}")
        if not words:
            return
        for index in chosen:
            (self._vcpus[index] / "kvmeter_switches").write_text(" ".join(words))
        deadline = Deadline(_APPLY_SECONDS)
        while any(self._switches(index)["pending"] == "1" for index in chosen):
            if deadline.passed:
                log.info("Some vCPUs are not running. They will change when they next run.")
                return
            time.sleep(0.01)

    def execute(
        self, command: str, arguments: Mapping[str, object] | None = None, shape: Any = None
    ) -> Any:
        with self._explained():
            if command == "x-query-kvmeter":
                return {"vcpus": list(self._query())}
            if command == "x-kvmeter-set":
                self._set(arguments or {})
                return {}
        raise RefusedError(f"{self.name} has no monitor: name the VM with --qmp or --domain")

    def reset(self) -> None:
        self.execute("system_reset")
