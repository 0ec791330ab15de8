# SPDX-License-Identifier: GPL-2.0-or-later
"""Have the patched KVM sample a VM of this machine, and fetch the samples."""

import errno
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from kvmeter.attribution.samples import SAMPLE_BYTES, Samples
from kvmeter.attribution.tasks import TaskLayout
from kvmeter.counters.running_vm import NoStatisticsError
from kvmeter.counters.sources.debugfs import vcpu_directories
from kvmeter.counters.sources.processes import LocalProcess
from kvmeter.errors import KvmeterError

# The mean number of exits between two samples, at which `make bench` checks what they cost.
PERIOD = 1024
_BUFFER_BYTES = 1024 * SAMPLE_BYTES
_DRAIN_SECONDS = 0.05
_REFUSALS = {
    errno.ENOENT: "the host's KVM has an older release of the kvmeter patches",
    errno.EPERM: "only root may sample a guest, and not if the kernel is in lockdown",
    errno.EOPNOTSUPP: "a protected guest cannot be sampled",
    errno.EBUSY: "another program is sampling this guest",
}


class CannotSampleError(KvmeterError):
    """The message is a clause."""


def sampling_settings(period: int, tasks: TaskLayout | None) -> str:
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
                file.write(sampling_settings(PERIOD, tasks).encode())
        except NoStatisticsError as error:
            raise CannotSampleError(str(error)) from None
        except OSError as error:
            raise CannotSampleError(_REFUSALS.get(error.errno or 0, str(error))) from None
        drainer = threading.Thread(target=drain, daemon=True)
        drainer.start()
        stack.callback(drainer.join)
        stack.callback(done.set)
        yield samples
