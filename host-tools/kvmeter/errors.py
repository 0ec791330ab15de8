# SPDX-License-Identifier: GPL-2.0-or-later
"""The errors that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class KvmeterError(Exception):
    """The job could not be done. The message is one line: what is at fault and what to do.

    `evidence` holds the lines of a log that go with it, if any.
    """

    def __init__(self, message: str, evidence: str = "") -> None:
        super().__init__(message)
        self.evidence = evidence


class LocatedError(KvmeterError):
    """A fault in a file, with its line if that is known."""

    def __init__(self, file: object, line: int | None, cause: object) -> None:
        super().__init__(f"{file}, line {line}: {cause}" if line else f"{file}: {cause}")


class BrokenKernelError(KvmeterError):
    """A lab's kernel does not build or boot, or its KVM does not load. A bisection skips it."""


class Stopped(SystemExit):
    """A signal has told us to stop. As a SystemExit, it passes through asyncio and click."""


def unknown_name(what: str, name: str, known: Iterable[str]) -> KvmeterError:
    choices = list(known)
    near = get_close_matches(name.lower(), choices)
    hint = f"did you mean {' or '.join(near)}?" if near else f"choose from {', '.join(choices)}"
    return KvmeterError(f"unknown {what} {name!r}: {hint}")
