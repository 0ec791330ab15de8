# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter launch: keep a guest running, with a QMP socket on this machine."""

import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

from kvmeter.errors import KvmeterError, Stopped
from kvmeter.guests.job import GuestJob
from kvmeter.hosts.base import Deadline
from kvmeter.output.formats import print_json
from kvmeter.progress import log
from kvmeter.vm.guest import Ending, start_guest

_LONGEST_SOCKET_PATH = 107


def _make_room_for_socket(path: Path) -> None:
    """Remove a socket that nothing listens on. Anything else there is left alone."""
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise KvmeterError(
            f"--qmp {path}: a socket's path has at most {_LONGEST_SOCKET_PATH} bytes"
        )
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise KvmeterError(f"--qmp {path}: {path.parent} is not a directory that you can write to")
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
            except BlockingIOError:
                pass
    if os.path.lexists(path):
        raise KvmeterError(f"--qmp {path} is in use, or is another file: choose another path")


def launch(
    job: GuestJob, qmp: Path, serial: Path | None, paused: bool, timeout: float | None, output: str
) -> int:
    """Returns the exit status."""
    if job.dry_run:
        job.show(output)
        return 0
    _make_room_for_socket(qmp)
    if serial and serial.exists() and any(serial.samefile(p) for p in job.spec.files.values()):
        raise KvmeterError(f"--serial {serial} would overwrite a file that the guest boots from")
    with ExitStack() as stack:
        console = sys.stdout.buffer if output == "table" else sys.stderr.buffer
        if serial:
            console = stack.enter_context(serial.open("ab"))

        def copy(data: bytes) -> None:
            console.write(data)
            console.flush()

        host = stack.enter_context(job.open_host())
        guest = stack.enter_context(
            start_guest(host, job.spec, one_boot=False, paused=paused, serial=copy)
        )
        # Only now is there something to put in the place of an earlier console.
        if serial and serial.is_file():
            console.truncate(0)
        stack.enter_context(guest.publish_qmp(qmp))
        log.info("QMP is at %s. Stop the guest with Ctrl-C.", qmp)
        if output == "json":
            print_json({"host": host.info.to_json(), "qmp": str(qmp)})
            sys.stdout.flush()
        try:
            ending = guest.wait(None, Deadline(timeout))
        except Stopped:
            ending = None
        has_exited = ending not in (None, Ending.TIMEOUT)
        # QEMU must end in good order for a disk to hold all that was written to it.
        keeps_writes = any(disk.keeps_writes for disk in job.spec.disks)
        code = guest.finish() if has_exited or keeps_writes else None
    if ending is Ending.TIMEOUT:
        raise KvmeterError(f"the guest was still running after {timeout:g} s (--timeout)")
    if has_exited:
        log.info("The guest exited" + (f" with code {code}" if code else ""))
    return 1 if code else 0
