# SPDX-License-Identifier: GPL-2.0-or-later
"""Keep a program such as perf running on a host for as long as a block of our code runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline, Host

_HOLD = ("sh", "-c", "echo holding; read line <release")


@contextmanager
def alongside(host: Host, directory: PurePosixPath, argv: Sequence[str]) -> Iterator[bytearray]:
    """`argv` is given a command to watch. Yields its output, which is complete after the block."""
    output = bytearray()
    host.run(["mkfifo", "release"], directory)
    with host.start([*argv, *_HOLD], directory) as process:
        deadline = Deadline(host.patience)
        while b"holding\n" not in output:
            if process.pump(output.extend, output.extend, 0.2) is not None or deadline.passed:
                raise KvmeterError(f"{argv[0]} did not start", output.decode(errors="replace"))
        output.clear()
        yield output
        host.run(["sh", "-c", "echo >release; rm release"], directory)
        if host.wait(process, argv[0], output.extend, output.extend, Deadline(host.patience)):
            raise KvmeterError(f"{argv[0]} failed", output.decode(errors="replace"))
