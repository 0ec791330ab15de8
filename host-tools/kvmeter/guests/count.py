# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter count: run a guest to its end, and print its counters."""

from kvmeter.counters.counting import CountedRun, UnfinishedRunError, count
from kvmeter.counters.render.as_csv import print_csv
from kvmeter.counters.render.as_json import run_json
from kvmeter.counters.render.as_table import print_regions, print_snapshot
from kvmeter.errors import KvmeterError
from kvmeter.guests.job import GuestJob
from kvmeter.output.formats import print_json
from kvmeter.output.terminal import print_text
from kvmeter.progress import log
from kvmeter.vm.guest import Ending

_CONSOLE_LINES = 10


def _print(run: CountedRun, output: str) -> None:
    if output == "json":
        print_json(run_json(run))
    elif output == "csv":
        print_csv(run.snapshot, run.regions)
    else:
        for line in run.console.splitlines()[-_CONSOLE_LINES:]:
            print_text(f"guest: {line}")
        print_snapshot(run.snapshot)
        print_regions(run.regions, run.snapshot.host)


def count_guest(job: GuestJob, until: str | None, timeout: float, output: str) -> int:
    """Returns the exit status."""
    if job.dry_run:
        job.show(output)
        return 0
    # The result is printed before the lab ends, since that can fail too.
    with job.open_host() as host:
        log.info("Running the guest")
        try:
            run = count(host, job.spec, until, timeout)
        except UnfinishedRunError as error:
            _print(error.run, output)
            raise KvmeterError(str(error), error.evidence if output == "csv" else "") from None
        _print(run, output)
    if until and run.ending is not Ending.TEXT:
        log.info("The guest ended without printing %r", until)
    if run.exit_code:
        log.info("The guest exited with code %d", run.exit_code)
    return 1 if run.exit_code else 0
