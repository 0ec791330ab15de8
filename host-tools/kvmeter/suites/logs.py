# SPDX-License-Identifier: GPL-2.0-or-later
"""Where a test's log goes."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Sink

_LONGEST_STEM = 200
_MOST_MIB = 128
_MOST_LINES = 1_000_000


def log_name(test: str) -> str:
    """One visible file for each test, whatever is in its name."""
    stem = quote(test, safe="")
    if stem[0] in ".-":
        stem = f"%{ord(stem[0]):02X}{stem[1:]}"
    if len(stem) > _LONGEST_STEM:
        stem = f"{stem[:_LONGEST_STEM]}-{hashlib.sha256(test.encode()).hexdigest()[:16]}"
    return f"{stem}.log"


def writable_log(directory: Path, test: str) -> Path:
    """An earlier log in that place is left as it is."""
    path = directory / log_name(test)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise KvmeterError(
            f"cannot write {path}: {error.strerror}; choose another directory with --logs"
        ) from error
    return path


@contextmanager
def guest_output(log: Path) -> Iterator[Sink]:
    """The guest decides how much it prints, so too much of it is an error."""
    lines = 0

    def write(data: bytes) -> None:
        nonlocal lines
        lines += data.count(b"\n")
        if lines > _MOST_LINES or file.tell() + len(data) > _MOST_MIB << 20:
            raise KvmeterError(f"it printed more than {_MOST_LINES:,} lines or {_MOST_MIB} MiB")
        file.write(data)

    with log.open("ab", buffering=0) as file:
        yield write


def append_note(log: Path, text: str) -> None:
    """Our own words, marked so that they cannot be taken for the guest's."""
    note = "".join(f"kvmeter: {line}\n" for line in text.splitlines())
    with log.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read() not in (b"", b"\n"):
            note = f"\n{note}"
        file.write(note.encode(errors="backslashreplace"))
