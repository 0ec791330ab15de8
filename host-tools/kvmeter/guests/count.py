# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter count: run a guest to its end, and print its counters."""

from functools import partial

from kvmeter.attribution.booted import observe_code
from kvmeter.attribution.flame import Flames
from kvmeter.attribution.wishes import CodeWishes
from kvmeter.counters.counting import CountedRun, UnfinishedRunError, count
from kvmeter.counters.render.as_csv import print_csv
from kvmeter.counters.render.as_json import run_json
from kvmeter.counters.render.as_table import print_regions, print_snapshot
from kvmeter.counters.render.code import print_code, print_code_csv
from kvmeter.errors import KvmeterError
from kvmeter.guests.job import GuestJob
from kvmeter.output.formats import print_json
from kvmeter.output.terminal import print_text
from kvmeter.progress import log
from kvmeter.vm.guest import Ending

_CONSOLE_LINES = 10


def _print(run: CountedRun, output: str) -> None:
    code, host = run.snapshot.code, run.snapshot.host
    if output == "json":
        print_json(run_json(run))
    elif output == "csv" and code:
        print_code_csv(code, host)
    elif output == "csv":
        print_csv(run.snapshot, run.regions)
    else:
        for line in run.console.splitlines()[-_CONSOLE_LINES:]:
            print_text(f"guest: {line}")
        print_snapshot(run.snapshot)
        print_regions(run.regions, host)
        if code:
            print_code(code, host)


def count_guest(
    job: GuestJob, until: str | None, timeout: float, output: str, code: CodeWishes | None = None
) -> int:
    """Returns the exit status."""
    if job.dry_run:
        job.show(output)
        return 0
    observer = partial(observe_code, code, job.spec.image) if code else None

    def report(run: CountedRun) -> None:
        _print(run, output)
        if code and run.snapshot.code:
            subject = job.spec.image.name if job.spec.image else "the guest"
            Flames(code.flames).add(run.snapshot.code, subject, run.snapshot.host)

    # The result is printed before the lab ends, since that can fail too.
    with job.open_host() as host:
        log.info("Running the guest")
        try:
            run = count(host, job.spec, until, timeout, observer)
        except UnfinishedRunError as error:
            report(error.run)
            raise KvmeterError(str(error), error.evidence if output == "csv" else "") from None
        report(run)
    if until and run.ending is not Ending.TEXT:
        log.info("The guest ended without printing %r", until)
    if run.exit_code:
        log.info("The guest exited with code %d", run.exit_code)
    if run.snapshot.code and run.snapshot.code.refused:
        raise KvmeterError("; ".join(run.snapshot.code.refused))
    return 1 if run.exit_code else 0
