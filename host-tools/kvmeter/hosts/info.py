# SPDX-License-Identifier: GPL-2.0-or-later
"""What kind of machine a number came from."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

# A lab carries this mark on its kernel's command line, and its guests as a character device.
_MARK = re.compile(r"\bkvmeter-lab-(intel|amd)\b")


@dataclass(frozen=True)
class HostInfo:
    """`kind` is native, intel, amd or unknown. None stands for "cannot be told"."""

    kind: str
    emulated: bool | None
    virtual: bool | None

    @property
    def description(self) -> str:
        return {
            "intel": "the Intel lab (emulated by Bochs)",
            "amd": "the AMD lab (emulated by QEMU TCG)",
            "native": "this machine" + (" (itself a VM)" if self.virtual else ""),
        }.get(self.kind, "an unknown host")

    @property
    def clock(self) -> str:
        """What times from this host are."""
        return {True: "emulated", False: "hardware", None: "unknown"}[self.emulated]

    @property
    def tick_unit(self) -> str | None:
        """What a guest's TSC counts. None if that is nothing worth showing."""
        return {"native": "TSC cycles", "intel": "instructions"}.get(self.kind)

    def to_json(self) -> dict[str, object]:
        return asdict(self)


UNKNOWN_HOST = HostInfo("unknown", None, None)


def lab_info(kind: str) -> HostInfo:
    return HostInfo(kind, emulated=True, virtual=True)


def lab_mark(kind: str) -> str:
    return f"kvmeter-lab-{kind}"


def marked_lab(text: str) -> HostInfo | None:
    match = _MARK.search(text)
    return lab_info(match[1]) if match else None


def cpu_flags() -> set[str]:
    match = re.search(r"^flags\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return set(match[1].split()) if match else set()


def this_machine() -> HostInfo:
    if lab := marked_lab(Path("/proc/cmdline").read_text(errors="replace")):
        return lab
    return HostInfo("native", emulated=False, virtual="hypervisor" in cpu_flags())
