# SPDX-License-Identifier: GPL-2.0-or-later
"""Run one test on a host that is up."""

import shlex
from dataclasses import replace
from pathlib import Path

from kvmeter.counters.counting import stopped_snapshot
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline, Host
from kvmeter.suites.cpu_features import missing_features
from kvmeter.suites.logs import append_note, guest_output
from kvmeter.suites.plan import Planned
from kvmeter.suites.results import SuiteResult, SuiteVerdict, judge
from kvmeter.suites.settings import FileChecks
from kvmeter.vm.checks import parse_checks, parse_summary
from kvmeter.vm.guest import Ending, Guest, QemuRefusedError, start_guest

# A guest that has hung may have taken its lab with it, so we do not wait long for its counters.
_HUNG_SECONDS = 15


def _unmet_check(host: Host, file_checks: FileChecks) -> str | None:
    for path, wanted in file_checks:
        read = host.run(["sh", "-c", '[ -f "$1" ] && cat <"$1"', "sh", path])
        if read.status:
            return f"it needs {path}={wanted}, and the host has no such file to read"
        if (found := read.text.rstrip("\n")) != wanted:
            return f"it needs {path}={wanted}, and the host has {found[:40]!r}"
    return None


class _Run:
    """`result` holds what is known so far, which is worth keeping if the run breaks."""

    def __init__(self, test: Planned, log: Path) -> None:
        self.result = SuiteResult(test.name, SuiteVerdict.FAIL)
        self._settings = test.settings
        self._log = log

    def _skip(self, reason: str) -> None:
        self.result = replace(self.result, verdict=SuiteVerdict.SKIP, reason=reason)

    def read_checks(self) -> None:
        console = self._log.read_bytes().decode(errors="replace")
        checks, summary = parse_checks(console), parse_summary(console)
        self.result = replace(self.result, checks=checks, summary=summary)

    def on(self, host: Host) -> None:
        spec = self._settings.spec
        if reason := _unmet_check(host, self._settings.file_checks):
            return self._skip(reason)
        append_note(self._log, f"QEMU options: {shlex.join(spec.options(str(spec.image)))}")
        try:
            with (
                guest_output(self._log) as serial,
                start_guest(host, spec, paused=True, serial=serial) as guest,
            ):
                self._follow(guest)
        except QemuRefusedError as error:
            self._skip(f"QEMU refuses it: {error.complaint}")

    def _follow(self, guest: Guest) -> None:
        missing = missing_features(guest.qmp, self._settings.spec.cpu)
        if missing.named:
            guest.finish()
            return self._skip(f"the host lacks the CPU feature {', '.join(missing.named)}")
        self.result = replace(self.result, missing_features=missing.of_model)
        guest.qmp.execute("cont")
        ending = guest.wait(None, Deadline(self._settings.seconds or None))
        if ending is Ending.TIMEOUT:
            reason = f"timeout after {self._settings.seconds:g} s"
            self.result = replace(self.result, timed_out=True, reason=reason)
            guest.qmp.seconds = _HUNG_SECONDS
        self.result = replace(self.result, vcpus=stopped_snapshot(guest).vcpus)
        exit_code = guest.finish()
        self.read_checks()
        for line in guest.complaints():
            append_note(self._log, f"QEMU: {line}")
        if ending is not Ending.TIMEOUT:
            verdict, reason = judge(ending, exit_code, self.result.checks)
            self.result = replace(self.result, verdict=verdict, reason=reason, exit_code=exit_code)


def run_test(host: Host, test: Planned, log: Path) -> SuiteResult:
    """The guest's output is added to `log` as it comes."""
    run = _Run(test, log)
    try:
        test.settings.spec.check()
    except KvmeterError as error:
        return replace(run.result, reason=str(error))
    try:
        run.on(host)
    except KvmeterError as error:
        run.read_checks()
        append_note(log, error.evidence)
        reason = "; ".join(filter(None, (run.result.reason, str(error))))
        return replace(run.result, verdict=SuiteVerdict.FAIL, reason=reason, broken=True)
    return run.result
