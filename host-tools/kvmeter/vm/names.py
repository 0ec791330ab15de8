# SPDX-License-Identifier: GPL-2.0-or-later
"""The names of events to trap and CPUID features to mask, as people write them."""

import re

from kvmeter.errors import KvmeterError, unknown_name

EVENTS = ("cr3", "invpcid", "invlpg")
# QEMU has the same list. This copy refuses a mistake before a lab is booted.
FEATURES = (
    *("pcid", "invpcid", "smep", "smap", "fsgsbase", "umip", "pku", "erms", "fsrm"),
    *("md-clear", "flush-l1d", "spec-ctrl", "stibp", "ssbd"),
    *("ibpb", "ibrs", "amd-stibp", "amd-ssbd", "virt-ssbd"),
)
ALIASES = {
    "enhanced-rep-movsb": "erms",
    "fast-short-rep-mov": "fsrm",
    "l1d-flush": "flush-l1d",
    "ibrs-ibpb": "spec-ctrl",
    "intel-stibp": "stibp",
    "spec-ctrl-ssbd": "ssbd",
    "amd-ibpb": "ibpb",
    "amd-ibrs": "ibrs",
}
NEEDED_TO_BOOT = ("cmov", "cx8", "fpu", "fxsr", "lm", "msr", "pae", "pse", "sse", "sse2", "syscall")


def _split(text: str) -> list[str]:
    words = (re.sub(r"[\s_]+", "-", word.strip().lower()) for word in re.split("[,:]", text))
    names = list(dict.fromkeys(word for word in words if word))
    if not names:
        raise KvmeterError(f"{text!r} names nothing: give a list, or none")
    if "none" in names and len(names) > 1:
        raise KvmeterError(f"{text!r}: none cannot be one of several")
    return [] if names == ["none"] else names


def parse_events(text: str) -> tuple[str, ...]:
    names = _split(text)
    for name in names:
        if name not in EVENTS:
            raise unknown_name("event to trap", name, EVENTS)
    return tuple(names)


def parse_features(text: str) -> tuple[str, ...]:
    names = [ALIASES.get(name, name) for name in _split(text)]
    for name in names:
        if name in NEEDED_TO_BOOT:
            raise KvmeterError(f"cannot mask {name}: a 64-bit guest needs it to boot")
        if name == "pge":
            raise KvmeterError(
                "cannot mask pge: that would do nothing, "
                "as KVM lets the guest set CR4.PGE regardless, and 64-bit Linux does"
            )
        if name not in FEATURES:
            raise unknown_name("CPUID feature", name, FEATURES)
    return tuple(dict.fromkeys(names))
