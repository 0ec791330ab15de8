# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep one host up for many jobs, because a lab takes a long time to boot."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from kvmeter.errors import KvmeterError
from kvmeter.hosts.choose import HostChoice, bring_up
from kvmeter.hosts.workspace import Workspace


class HostKeeper(ExitStack):
    def __init__(self, least_mib: int = 512) -> None:
        """Every host has room for a guest of `least_mib`, so that few guests cost a reboot."""
        super().__init__()
        self._least_mib = least_mib
        self._kept: tuple[HostChoice, int, int, Workspace] | None = None

    def at(
        self, choice: HostChoice, cpus: int = 1, memory_mib: int = 0, fresh: bool = False
    ) -> Workspace:
        """The host that is up if it fits, or else a new one. `fresh` boots a lab again."""
        if self._kept and not (fresh and choice.kind.is_booted):
            kept, kept_cpus, kept_mib, workspace = self._kept
            has_kvm = kept.carries_patches or not choice.carries_patches
            is_large_enough = cpus <= kept_cpus and memory_mib <= kept_mib
            if replace(kept, kvm=choice.kvm) == choice and has_kvm and is_large_enough:
                if choice.kind.is_booted:
                    workspace.host.load_kvm(choice.kvm)
                return workspace
        self.close()
        memory_mib = max(memory_mib, self._least_mib)
        host = self.enter_context(bring_up(choice, cpus, memory_mib))
        workspace = Workspace(host, choice.stack, self.enter_context(host.workspace()))
        self._kept = choice, cpus, memory_mib, workspace
        return workspace

    def close(self) -> None:
        self._kept = None
        super().close()

    def discard(self) -> None:
        """Close a host whose trouble has been reported already, without waiting for it."""
        self._kept = None
        reported = KvmeterError("discarded")
        with suppress(KvmeterError):
            self.__exit__(KvmeterError, reported, None)
