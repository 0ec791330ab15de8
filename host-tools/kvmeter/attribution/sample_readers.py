# SPDX-License-Identifier: GPL-2.0-or-later
"""Have the patched KVM sample a VM, on this machine or on a host, and fetch the samples."""

import errno
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from kvmeter.attribution.samples import SAMPLE_BYTES, Samples
from kvmeter.attribution.tasks import TaskLayout
from kvmeter.build.programs import build_programs
from kvmeter.counters.running_vm import NoStatisticsError
from kvmeter.counters.sources.debugfs import vcpu_directories
from kvmeter.counters.sources.processes import LocalProcess
from kvmeter.errors import KvmeterError
from kvmeter.hosts.base import Deadline, Host, Process, complaint_in

# The mean number of exits between two samples, at which `make bench` checks what they cost.
PERIOD = 1024
_BUFFER_BYTES = 1024 * SAMPLE_BYTES
_DRAIN_SECONDS = 0.05
_LONGEST_FETCH_SECONDS = 0.5
_REFUSALS = {
    errno.ENOENT: "the host's KVM has an older release of the kvmeter patches",
    errno.EPERM: "only root may sample a guest, and not if the kernel is in lockdown",
    errno.EOPNOTSUPP: "a protected guest cannot be sampled",
    errno.EBUSY: "another program is sampling this guest",
}


class CannotSampleError(KvmeterError):
    """The message is a clause."""


def _settings(period: int, tasks: TaskLayout | None) -> str:
    current, name = tasks or (0, 0)
    return f"period={period} task={current} name={name}"


@contextmanager
def local_reader(process: LocalProcess, tasks: TaskLayout | None) -> Iterator[Samples]:
    """The samples are complete after the block."""
    samples, done = Samples(), threading.Event()

    def drain() -> None:
        # If the VM has ended, whoever reads its counters says so.
        with suppress(OSError):
            is_last = False
            while not is_last:
                is_last = done.wait(_DRAIN_SECONDS)
                for file in files:
                    samples.feed(file.read(_BUFFER_BYTES))

    with ExitStack() as stack:
        try:
            paths = [vcpu / "kvmeter_samples" for vcpu in vcpu_directories(process)]
            files = [stack.enter_context(path.open("r+b", buffering=0)) for path in paths]
            for file in files:
                file.write(_settings(PERIOD, tasks).encode())
        except NoStatisticsError as error:
            raise CannotSampleError(str(error)) from None
        except OSError as error:
            raise CannotSampleError(_REFUSALS.get(error.errno or 0, str(error))) from None
        drainer = threading.Thread(target=drain, daemon=True)
        drainer.start()
        stack.callback(drainer.join)
        stack.callback(done.set)
        yield samples


class HostReader:
    """Call fetch() often, or KVM's buffers fill."""

    def __init__(self, host: Host, directory: PurePosixPath, process: Process) -> None:
        self.samples = Samples()
        self._host, self._directory, self._process = host, directory, process
        self._messages = bytearray()

    def fetch(self) -> None:
        before, deadline = None, Deadline(_LONGEST_FETCH_SECONDS)
        while before != self.samples.fed_bytes and not deadline.passed:
            before = self.samples.fed_bytes
            self._process.pump(self.samples.feed, self._messages.extend, 0.005)

    def await_line(self, line: str) -> None:
        deadline = Deadline(self._host.patience)
        while not self._messages.endswith(f"{line}\n".encode()):
            status = self._process.pump(self.samples.feed, self._messages.extend, 0.2)
            if status is not None or deadline.passed:
                raise CannotSampleError(complaint_in(self._messages) or "our reader hangs")
        self._messages.clear()

    def _send(self, line: str) -> None:
        # Opening it for reading too does not wait for a reader that has died.
        self._host.output("sh", "-c", f"echo {line} 1<>{self._directory}/control")

    def set(self, period: int, tasks: TaskLayout | None = None) -> None:
        self._send(line := _settings(period, tasks))
        self.await_line(line)

    def finish(self) -> Samples:
        self._send("")
        sinks = self.samples.feed, self._messages.extend
        if self._host.wait(self._process, "drain-samples", *sinks, Deadline(self._host.patience)):
            raise CannotSampleError(complaint_in(self._messages))
        return self.samples


@contextmanager
def host_reader(host: Host, pid: int) -> Iterator[HostReader]:
    program = build_programs("code tracer", Path(__file__).with_name("programs")) / "drain-samples"
    argv = ["sh", "-c", f"mkfifo control && exec ./{program.name} {pid} control"]
    with host.workspace() as directory:
        host.put(program, directory / program.name)
        with host.start(argv, directory) as process:
            reader = HostReader(host, directory, process)
            reader.await_line("ready")
            yield reader
