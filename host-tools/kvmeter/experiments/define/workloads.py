# SPDX-License-Identifier: GPL-2.0-or-later
"""The workloads of guest-tests/linux/workloads, and how much of each makes a batch."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

# In a guest: the working directory, and the directory of the scripts that run the workloads.
WORK, SCRIPTS = PurePosixPath("/work"), PurePosixPath("/kvmeter")


@dataclass(frozen=True)
class Workload:
    name: str
    # Its name to the `workload` program.
    kind: str
    # Operations in a batch. An emulated batch is short, so that most see no timer interrupt.
    emulated_batch: int
    hardware_batch: int
    arguments: tuple[tuple[str, str], ...] = ()
    # How many operations one run of a user's command stands for.
    operations_per_run: int = 1
    # It finds that number in the run's output instead.
    operations_pattern: re.Pattern[str] | None = None
    # Each is a place in the guest, and what is copied there.
    files: tuple[tuple[PurePosixPath, Path], ...] = ()
    # A script that runs once in each boot, before anything is measured.
    setup: str | None = None

    @property
    def needs_stamps(self) -> bool:
        return self.kind.endswith("-crossing")

    @property
    def starts_processes(self) -> bool:
        return self.kind in ("spawn", "execl", "shell", "command")

    @property
    def needs_guest(self) -> bool:
        return self.kind == "port-exit"

    def variant(self, name: str, **arguments: str) -> "Workload":
        return replace(self, name=name, arguments=tuple((dict(self.arguments) | arguments).items()))


# The batch in a lab and on hardware, and the arguments that each kind takes.
_KINDS: dict[str, tuple[int, int, tuple[str, ...]]] = {
    "getppid": (200, 100_000, ()),
    "syscall-mix": (40, 20_000, ()),
    "pipe": (20, 20_000, ()),
    "context-switch": (2, 5000, ()),
    "ping-pong": (2, 5000, ()),
    "spawn": (10, 100, ()),
    "execl": (10, 50, ()),
    "file-copy": (10, 20_000, ("block", "size")),
    "shell": (1, 10, ("jobs",)),
    "compute": (10, 20_000, ()),
    "poll1": (100, 100_000, ()),
    "poll2": (2, 5000, ()),
    # A batch of faults is also one mapping, which must stay small beside the injected tenth.
    "page-fault": (50, 20_000, ()),
    "unmap": (2, 10_000, ()),
    "working-set": (20, 10_000, ("size", "reads", "huge")),
    "syscall-crossing": (200, 50_000, ()),
    "fault-crossing": (50, 20_000, ()),
    "port-exit": (10, 5000, ()),
}
ARGUMENTS = {kind: arguments for kind, (_, _, arguments) in _KINDS.items()}
BUILT_IN = {kind: Workload(kind, kind, lab, metal) for kind, (lab, metal, _) in _KINDS.items()}
BUILT_IN |= {
    variant.name: variant
    for variant in (
        BUILT_IN["file-copy"].variant("file-copy-256", block="256", size="500k"),
        BUILT_IN["file-copy"].variant("file-copy-4096", block="4096", size="8000k"),
        BUILT_IN["shell"].variant("shell-8", jobs="8"),
    )
}
