# SPDX-License-Identifier: GPL-2.0-or-later
"""Check a QMP message by type as it comes in, so that nothing further on has to doubt it.

Each shape has only the members that kvmeter reads.
"""

from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from kvmeter.errors import KvmeterError

_Natural = Annotated[int, msgspec.Meta(ge=0)]
_Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Clock = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Stat(msgspec.Struct, gc=False):
    name: str
    value: _Natural | bool | list[_Natural]


class VcpuStats(msgspec.Struct, rename="kebab"):
    qom_path: str
    stats: list[Stat]


class _Chardev(TypedDict):
    label: str


class _Kvm(TypedDict):
    enabled: bool


class _Switches(TypedDict):
    traps: list[str]
    timing: bool


class _Feature(TypedDict):
    name: str
    present: bool
    enforced: bool


class _Mask(TypedDict):
    effective: list[str]
    pending: NotRequired[list[str]]
    warnings: list[str]
    features: list[_Feature]


class _RegionVcpu(msgspec.Struct):
    index: _Index
    exact: bool
    stats: list[Stat]


class _Region(msgspec.Struct):
    name: str
    vcpu: _Index
    epoch: _Natural
    passes: _Natural
    vcpus: list[_RegionVcpu]


class RegionList(msgspec.Struct):
    regions: list[_Region]
    open: _Natural
    dropped: _Natural


class Column(msgspec.Struct):
    name: str
    # The index of its first value in a row, and how many values it has.
    first: _Index
    size: Annotated[int, msgspec.Meta(ge=1)]
    boolean: bool


class _Row(msgspec.Struct):
    index: _Index
    values: list[_Natural]


class PackedStats(msgspec.Struct, rename="kebab"):
    # A list of Column, which is most of the reply, and the same for all the VMs of a host.
    columns: msgspec.Raw
    vcpus: list[_Row]
    epoch: _Natural
    clock_ns: _Clock


_Cpu = TypedDict("_Cpu", {"cpu-index": _Index, "qom-path": str, "thread-id": _Index})
_Vcpu = TypedDict(
    "_Vcpu",
    {
        "index": _Index,
        "qom-path": str,
        "wanted": _Switches,
        "effective": _Switches,
        "observed": list[str],
    },
)
_State = TypedDict(
    "_State",
    {
        "epoch": _Natural,
        "clock-ns": _Clock,
        "vcpus": list[_Vcpu],
        "cpuid-mask": _Mask,
    },
)
_SHAPES: dict[str, Any] = {
    "query-chardev": list[_Chardev],
    "query-kvm": _Kvm,
    "query-cpus-fast": Annotated[list[_Cpu], msgspec.Meta(min_length=1)],
    "x-query-kvmeter": _State,
}


class RefusedError(KvmeterError):
    """QEMU understood the command, and would not carry it out."""


class NoSuchCommandError(RefusedError):
    pass


class _Refusal(msgspec.Struct):
    error_class: str = msgspec.field(name="class")
    desc: str


class _Number(msgspec.Struct):
    major: int
    minor: int


class _Version(msgspec.Struct):
    qemu: _Number | None = None


class _Greeting(msgspec.Struct):
    version: _Version


class Message(msgspec.Struct):
    """A greeting, an event or a reply. A reply's value is decoded once its command is known."""

    greeting: _Greeting | None = msgspec.field(name="QMP", default=None)
    event: str | None = None
    id: Any = None
    error: _Refusal | None = None
    value: msgspec.Raw = msgspec.field(name="return", default_factory=msgspec.Raw)


def not_qemu(monitor: str, command: str, fault: object) -> KvmeterError:
    return KvmeterError(f"{monitor} does not answer {command} as QEMU does: {str(fault)[:200]}")


def parse_message(monitor: str, line: bytes | bytearray | str) -> Message:
    try:
        return msgspec.json.decode(line, type=Message)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise KvmeterError(f"{monitor} does not speak QMP ({error}): use a -qmp socket") from None


def value_of(monitor: str, command: str, reply: Message, shape: Any = None) -> Any:
    """As a `shape`, or else as plain JSON values, which are checked if we know the command."""
    if reply.error and reply.error.error_class == "CommandNotFound":
        raise NoSuchCommandError(f"the QEMU at {monitor} has no {command}")
    if reply.error:
        raise RefusedError(f"{monitor}: {reply.error.desc}")
    try:
        if shape:
            return msgspec.json.decode(reply.value, type=shape)
        value = msgspec.json.decode(reply.value)
        msgspec.convert(value, _SHAPES.get(command, Any))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise not_qemu(monitor, command, error) from None
    return value
