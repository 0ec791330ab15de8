# SPDX-License-Identifier: GPL-2.0-or-later
"""Tell whether the bytes at an address can be the instruction that made an exit."""

import re

LONGEST_INSTRUCTION = 15
_PREFIXES = rb"[\x26\x2e\x36\x3e\x64-\x67\xf2\xf3]{0,4}[\x40-\x4f]?"
# Only these instructions make these exits. The opcodes are in the vendors' manuals.
_OPCODES = {
    "cpuid": rb"\x0f\xa2",
    "hlt": rb"\xf4",
    "io": rb"[\x6c-\x6f\xe4-\xe7\xec-\xef]",
    "msr_read": rb"\x0f\x32|\x0f\x01\xc6|\xc4",
    "msr_write": rb"\x0f\x30|\x0f\x01\xc6|\xc4",
    "cr3_write": rb"\x0f\x22",
    "invlpg": rb"\x0f\x01",
    "invpcid": rb"\x0f\x38\x82",
}
_PATTERNS = {reason: re.compile(b"%b(?:%b)" % (_PREFIXES, op)) for reason, op in _OPCODES.items()}
# Any instruction can touch a device's memory, but a driver uses MOV, MOVZX or MOVS.
_MOVE = re.compile(_PREFIXES + rb"(?:(?:[\x88-\x8b\xc6\xc7]|\x0f[\xb6\xb7])[\0-\xbf]|[\xa0-\xa5])")
_DEVICE_ACCESS = ("tdp_misconfig", "apic_access")


def can_check(reason: str) -> bool:
    return reason in _PATTERNS


def contradicts(reason: str, instruction: bytes) -> bool:
    return can_check(reason) and not confirms(reason, instruction)


def confirms(reason: str, instruction: bytes) -> bool:
    pattern = _MOVE if reason in _DEVICE_ACCESS else _PATTERNS.get(reason)
    return bool(pattern and pattern.match(instruction))


def chance(reason: str) -> float:
    """Roughly how often the bytes at a wrong address would confirm an exit, with room to spare."""
    if reason in _DEVICE_ACCESS:
        return 0.15
    return {"io": 0.04, "hlt": 0.01}.get(reason, 1e-4) if can_check(reason) else 1
