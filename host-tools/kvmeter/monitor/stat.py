# SPDX-License-Identifier: GPL-2.0-or-later
"""kvmeter stat: print VMs' totals, their rates, or what they add while a command runs."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from kvmeter.attribution.flame import Flames
from kvmeter.attribution.wishes import CodeWishes
from kvmeter.counters.live import Reading, Sampler, Selection, Vm, read_each
from kvmeter.counters.readings import around, in_parallel, intervals
from kvmeter.counters.sources.recording import recorder, replay
from kvmeter.counters.tracers import Wishes
from kvmeter.errors import KvmeterError
from kvmeter.monitor.printer import ReadingPrinter
from kvmeter.progress import log


@dataclass
class Stat:
    selection: Selection
    wishes: Wishes
    output: str
    interval: float | None = None
    # Of intervals. 0 means no end.
    count: int = 1
    argv: tuple[str, ...] = ()
    code: CodeWishes | None = None
    _command_status: int = 0

    def _run_command(self) -> None:
        try:
            output = None if self.output == "table" else sys.stderr
            self._command_status = subprocess.run(self.argv, stdout=output).returncode
        except OSError as error:
            raise KvmeterError(f"cannot run {self.argv[0]}: {error.strerror}") from error
        if self._command_status:
            log.info("The command ended with status %d", self._command_status)

    def _samplers(self, vms: Sequence[Vm]) -> dict[Vm, Sampler]:
        if not self.code:
            return {vm: Sampler(vm, **self.selection.narrowed(self.wishes)) for vm in vms}
        if len(vms) > 1:
            raise KvmeterError(f"--by-code is for one VM, and {len(vms)} were found: name one")
        # Imported late, so that stat starts quickly without it.
        from kvmeter.attribution.running import CodeSampler

        return {vms[0]: CodeSampler(vms[0], self.code, code_is_optional=False, **self.wishes)}

    def _readings(self, vms: Sequence[Vm]) -> Iterator[Reading]:
        samplers = self._samplers(vms)
        if self.argv:
            readings = around(list(samplers.values()), self._run_command)
            return (replace(reading, command=self.argv) for reading in readings)
        if seconds := self.interval:
            count = self.count or None
            return in_parallel(vms, lambda vm: islice(intervals(samplers[vm], seconds), count))
        return read_each(vms, lambda vm: vm.snapshot())

    def run(self, record: Path | None, overwrite: bool, with_regions: bool) -> int:
        """Returns the exit status."""
        vms = self.selection.required_vms()
        printer = ReadingPrinter(self.output, self.selection.is_single and self.count == 1)
        last_errors: dict[str, str | None] = {}
        flames = Flames(self.code.flames if self.code else ())
        refused: tuple[str, ...] = ()
        with recorder(record, overwrite) if record else nullcontext() as save:
            for reading in self._readings(vms):
                # The only VM, if it has never answered, is most likely misnamed.
                if reading.error and self.selection.is_single and not last_errors:
                    raise KvmeterError(reading.error)
                if save:
                    save(reading)
                printer.print(reading, vms[0].regions() if with_regions else None)
                last_errors[reading.vm] = reading.error
                if (snapshot := reading.snapshot) and snapshot.code:
                    flames.add(snapshot.code, reading.vm, snapshot.host)
                    refused = snapshot.code.refused
        if refused:
            raise KvmeterError("; ".join(refused))
        if self.selection.failure:
            raise self.selection.failure
        return 2 if any(last_errors.values()) else 1 if self._command_status else 0


def print_recording(path: Path, output: str) -> None:
    printer, has_counters = ReadingPrinter(output, is_only=False), False
    for reading in replay(path):
        printer.print(reading)
        has_counters |= reading.snapshot is not None
    if not has_counters:
        raise KvmeterError(f"every reading in {path} is a failure")
