# SPDX-License-Identifier: GPL-2.0-or-later
"""Boot a guest, let it run to its end, and read what it did."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from kvmeter.counters.snapshot import Regions, Snapshot
from kvmeter.counters.sources.qmp import QmpSource, read_regions
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline, Host
from kvmeter.vm.guest import Ending, Guest, start_guest
from kvmeter.vm.spec import GuestSpec

DEFAULT_SECONDS = 180.0
_EVIDENCE_LINES = 10
# It is entered before the guest's first instruction. The function that it gives adds what it has
# seen to the last snapshot, while the guest is paused.
Observer = Callable[[Guest], AbstractContextManager[Callable[[Snapshot], Snapshot]]]


@dataclass(frozen=True)
class CountedRun:
    ending: Ending
    # None if the guest did not write to the exit port.
    exit_code: int | None
    console: str
    console_lost_bytes: int
    snapshot: Snapshot
    regions: Regions


def _last_lines(console: str) -> str:
    return "\n".join(console.splitlines()[-_EVIDENCE_LINES:])


class UnfinishedRunError(KvmeterError):
    """The guest hung or reset. `run` has what it printed and counted until then."""

    def __init__(self, message: str, run: CountedRun) -> None:
        super().__init__(message, _last_lines(run.console))
        self.run = run


def stopped_snapshot(guest: Guest) -> Snapshot:
    """Pause the guest first, because KVM's counters agree with each other only at rest."""
    guest.qmp.execute("stop")
    return QmpSource(guest.qmp, guest.host.info).snapshot()


def run_to_end(
    guest: Guest,
    spec: GuestSpec,
    until: str | None,
    seconds: float,
    complete: Callable[[Snapshot], Snapshot] | None = None,
) -> CountedRun:
    ending = guest.wait(until, Deadline(seconds or None))
    snapshot = stopped_snapshot(guest)
    snapshot = complete(snapshot) if complete else snapshot
    regions = read_regions(guest.qmp) if spec.regions else Regions()
    exit_code = guest.finish()
    console = guest.console
    if until and console.take(until):
        ending = Ending.TEXT
    return CountedRun(ending, exit_code, console.text, console.lost_bytes, snapshot, regions)


def count(
    host: Host,
    spec: GuestSpec,
    until: str | None = None,
    seconds: float = DEFAULT_SECONDS,
    observer: Observer | None = None,
) -> CountedRun:
    """A guest that hangs or resets is an error."""
    with start_guest(host, spec, paused=True) as guest:
        try:
            with observer(guest) if observer else nullcontext() as complete:
                guest.qmp.execute("cont")
                run = run_to_end(guest, spec, until, seconds, complete)
        except KvmeterError as error:
            error.evidence = error.evidence or _last_lines(guest.console.text)
            raise
    line = guest.console.last_line[:120]
    printed = f"its last line was {line!r}" if line else "it printed nothing"
    if run.ending is Ending.TIMEOUT:
        awaited = f"neither exited nor printed {until!r}" if until else "did not exit"
        raise UnfinishedRunError(
            f"the guest {awaited} within {seconds:g} s, and {printed}: "
            "raise --timeout, or stop at some text with --until",
            run,
        )
    if run.ending is Ending.RESET:
        raise UnfinishedRunError(
            f"the guest reset the machine, by a triple fault or a reboot, and {printed}: "
            "use --until to stop it sooner, or kvmeter launch to let it go on",
            run,
        )
    return run
