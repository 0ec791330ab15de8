# SPDX-License-Identifier: GPL-2.0-or-later
"""Readings in a file: a line that gives the version, then a line of JSON for each.

The keys are the fields of Reading and of what it holds, so those may be added to, with defaults,
but not renamed.
"""

import functools
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import msgspec

from kvmeter.counters.readings import Reading
from kvmeter.counters.snapshot import Snapshot, impossible_stat
from kvmeter.errors import KvmeterError, LocatedError
from kvmeter.progress import log
from kvmeter.text import NOT_UTF_8, read_regular

VERSION = 1
# Room for a VM of 4,096 vCPUs.
LONGEST_LINE = 32 << 20
_OPENING_BYTES = 100
_LAST_DATE = 2**37


@dataclass(frozen=True)
class _Header:
    kvmeter_recording: int


def _unicode(text: str) -> str:
    """A path or an argument may hold bytes that JSON cannot."""
    return os.fsencode(text).decode(errors="backslashreplace")


@contextmanager
def _draft(path: Path, overwrite: bool) -> Iterator[tuple[BinaryIO, Callable[[], None]]]:
    """Gives a file, and a function that keeps it. Until then, `path` is as good as untouched."""
    if overwrite and path.exists() and not path.is_file():
        with path.open("wb", buffering=0) as device:
            yield device, lambda: None
        return
    target = draft = path.resolve() if overwrite else path
    if overwrite and target.exists():
        # A file that we may not write is not ours to replace either.
        target.open("ab").close()
        draft = target.with_name(f".kvmeter-{secrets.token_hex(4)}")
    try:
        file = draft.open("xb", buffering=0)
    except FileExistsError:
        raise KvmeterError(f"{path} exists: record to another file, or add --overwrite") from None
    except OSError as error:
        raise KvmeterError(f"cannot write to {path}: {error.strerror}") from error
    with file, ExitStack() as unless_kept:
        unless_kept.callback(draft.unlink, missing_ok=True)

        @functools.cache
        def keep() -> None:
            if draft != target:
                shutil.copymode(target, draft)
                draft.replace(target)
            unless_kept.pop_all()

        yield file, keep


@contextmanager
def recorder(path: Path, overwrite: bool) -> Iterator[Callable[[Reading], None]]:
    """Each reading is written before the next is taken. A file without counters is not kept."""

    def write(line: object) -> None:
        data = msgspec.json.encode(line) + b"\n"
        try:
            while data:
                data = data[file.write(data) :]
        except OSError as error:
            raise KvmeterError(f"cannot write to {path}: {error.strerror}") from error

    def record(reading: Reading) -> None:
        error, snapshot = reading.error and _unicode(reading.error), reading.snapshot
        if snapshot:
            snapshot = replace(snapshot, warnings=tuple(map(_unicode, snapshot.warnings)))
        command = tuple(map(_unicode, reading.command))
        write(Reading(_unicode(reading.vm), snapshot, error, command, reading.unix_time))
        if snapshot:
            keep()

    with _draft(path, overwrite) as (file, keep):
        write(_Header(VERSION))
        yield record


def _fault(snapshot: Snapshot) -> str | None:
    """What its types allow, but no source gives."""
    if snapshot.interval_ns is not None and not 0 < snapshot.interval_ns < 2**64:
        return f"interval_ns is {snapshot.interval_ns}"
    for vcpu in snapshot.vcpus:
        if name := impossible_stat(vcpu.stats):
            return f"{name} of vCPU {vcpu.index} is {vcpu.stats[name]}"
        for access in vcpu.accesses or ():
            if not (0 < access.count < 2**64 and 0 <= (access.time_ns or 0) < 2**64):
                return f"an access of vCPU {vcpu.index} has an impossible count or time"
    for row in snapshot.code.rows if snapshot.code else ():
        if not (0 < row.count < 2**64 and 0 <= (row.time_ns or 0) < 2**64):
            return "a row of its code has an impossible count or time"
    return None


def _reading(line: str) -> Reading:
    reading = msgspec.json.decode(line, type=Reading)
    if (reading.snapshot is None) == (reading.error is None):
        raise msgspec.ValidationError("it needs either a snapshot or an error")
    if not 0 <= reading.unix_time < _LAST_DATE:
        raise msgspec.ValidationError(f"unix_time is {reading.unix_time}")
    if not (snapshot := reading.snapshot):
        return reading
    if fault := _fault(snapshot):
        raise msgspec.ValidationError(fault[:120])
    return replace(reading, snapshot=replace(snapshot, sources=(*snapshot.sources, "file")))


def _check_header(line: str, path: Path) -> None:
    try:
        version = msgspec.json.decode(line, type=_Header).kvmeter_recording
    except (msgspec.DecodeError, RecursionError):
        raise KvmeterError(
            f"{path} does not start as a recording does: make one with kvmeter stat --record"
        ) from None
    if version != VERSION:
        raise KvmeterError(
            f"{path} is a recording of version {version}, and this kvmeter reads {VERSION}: "
            "upgrade it"
        )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise LocatedError(path, number, f"it is longer than {LONGEST_LINE >> 20} MiB")
                if line.strip():
                    yield number, line
        except UnicodeDecodeError as error:
            # A cut through a character is a cut like any other.
            if error.reason != "unexpected end of data":
                raise LocatedError(path, None, NOT_UTF_8) from None
            log.info("%s ends in the middle of a reading, which is left out", path)


def is_recording(path: Path) -> bool:
    return path.is_file() and b'"kvmeter_recording"' in read_regular(path, _OPENING_BYTES)


def replay(path: Path) -> Iterator[Reading]:
    """A last line that was cut short is left out, with a warning."""
    lines = _lines(path)
    _check_header(first := next(lines, (0, ""))[1], path)
    is_empty = True
    for number, line in lines:
        # Recordings may be joined with cat.
        if line.strip() == first.strip():
            continue
        try:
            reading = _reading(line)
        except (msgspec.DecodeError, RecursionError) as error:
            if line.endswith("\n") or isinstance(error, msgspec.ValidationError):
                raise LocatedError(path, number, f"it is not a reading: {error}") from None
            log.info("%s ends in the middle of a reading, which is left out", path)
        else:
            is_empty = False
            yield reading
    if is_empty:
        raise KvmeterError(f"{path} holds no readings: it was stopped before its first")
