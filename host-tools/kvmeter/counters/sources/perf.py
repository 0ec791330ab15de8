# SPDX-License-Identifier: GPL-2.0-or-later
"""Trace a VM's exits with perf, which needs no patch and no monitor."""

import fcntl
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from kvmeter.cleanup import owned_process
from kvmeter.counters.snapshot import Snapshot
from kvmeter.counters.sources.code_tally import CodeTally
from kvmeter.counters.sources.exit_tally import ExitTally
from kvmeter.counters.sources.perf_stream import PerfStream
from kvmeter.counters.sources.processes import LocalProcess
from kvmeter.counters.tracers import NEEDS_ROOT, NO_TRACEPOINTS, CannotTraceError
from kvmeter.errors import KvmeterError
from kvmeter.hosts.info import this_machine

# A guest can exit faster than we can decode. The trace ends when this much is waiting.
BACKLOG_BYTES = 32 << 20
# Of the kernel's buffers, for all threads together.
_BUFFER_PAGES = 4096
_PIPE_BYTES = 1 << 20
_MESSAGE_BYTES = 8192
# perf starts this once it is tracing, and stops when it ends: with its input, and so with us.
_STARTED = b"kvmeter-tracing\n"
_HOLD = ("sh", "-c", f"echo {_STARTED.decode().strip()} >&2; read -r line; exit 0")
# perf loads and writes much at both ends, so it gets more time than a socket does.
_PATIENCE = 4


def _refusal(messages: str) -> str:
    if re.search(r"permi|paranoid|access|lockdown", messages, re.I):
        return NEEDS_ROOT
    if re.search(r"unknown tracepoint|unable to find|not mounted", messages, re.I):
        return NO_TRACEPOINTS
    lines = [line.strip() for line in messages.splitlines() if line.strip() not in ("", "Error:")]
    return f"perf failed: {lines[0][:200]}" if lines else "perf failed, and did not say why"


class PerfTrace:
    """A Trace. Events outside the times of `begin` and `finish` are not counted."""

    def __init__(self, perf: subprocess.Popen[bytes], tally: ExitTally, seconds: float) -> None:
        self.ended = threading.Event()
        self.overflowed = False
        self._perf, self._tally, self._seconds = perf, tally, seconds
        self._chunks: SimpleQueue[bytes] = SimpleQueue()
        self._decoded_bytes = 0
        self._failure: KvmeterError | None = None
        self._messages = b""
        self._announced = threading.Event()
        self._decoder = threading.Thread(target=self._decode, daemon=True)
        self._readers = [
            threading.Thread(target=job, daemon=True) for job in (self._receive, self._listen)
        ]
        for reader in self._readers:
            reader.start()

    def _listen(self) -> None:
        assert self._perf.stderr
        with self._perf.stderr as pipe:
            while data := os.read(pipe.fileno(), _MESSAGE_BYTES):
                self._messages = (self._messages + data)[-_MESSAGE_BYTES:]
                if _STARTED in self._messages:
                    self._announced.set()
        self._announced.set()

    def _receive(self) -> None:
        assert self._perf.stdout
        received = 0
        with self._perf.stdout as pipe:
            # The decoder lets us run once in 5 ms, so the pipe must hold that much of a storm.
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            while chunk := os.read(pipe.fileno(), _PIPE_BYTES):
                received += len(chunk)
                waiting = received - self._decoded_bytes
                if waiting > BACKLOG_BYTES and not self.ended.is_set():
                    self.overflowed = True
                    self.stop()
                # What is in the kernel's buffers by now still fits.
                if waiting > 3 * BACKLOG_BYTES:
                    self._failure = KvmeterError("perf did not stop in time: use --no-perf")
                    break
                self._chunks.put(chunk)
        self._chunks.put(b"")
        self.ended.set()

    def _decode(self) -> None:
        stream = PerfStream(self._tally.subscriptions, self._tally.lose)
        try:
            while chunk := self._chunks.get():
                stream.feed(chunk)
                self._decoded_bytes += len(chunk)
        except KvmeterError as error:
            self._failure = error
            self.stop()

    def wait_for_start(self) -> None:
        if not self._announced.wait(self._seconds):
            raise CannotTraceError(f"perf did not start within {self._seconds:g} s")
        if _STARTED not in self._messages:
            raise CannotTraceError(_refusal(self._messages.decode(errors="replace")))

    def stop(self) -> None:
        assert self._perf.stdin
        self.ended.set()
        with suppress(OSError):
            self._perf.stdin.close()

    def begin(self, start_ns: int) -> None:
        self._tally.start_ns = start_ns
        self._decoder.start()

    def finish(self, end_ns: int, process: LocalProcess) -> Snapshot:
        tally = self._tally
        tally.end_ns = end_ns
        if self.ended.is_set() and not self.overflowed and not self._failure:
            raise KvmeterError("the VM or perf stopped during the trace")
        self.stop()
        self._readers[0].join(self._seconds)
        if self._readers[0].is_alive():
            raise KvmeterError(f"perf did not stop within {self._seconds:g} s")
        self._decoder.join()
        if self._failure:
            raise self._failure
        warnings = []
        if self.overflowed:
            end_ns = max(tally.last_ns, tally.start_ns + 1)
            covered = (end_ns - tally.start_ns) / 1e9
            warnings.append(f"The exits came too fast to trace for more than {covered:.3g} s.")
        if tally.lost:
            warnings.append(f"perf lost {tally.lost:,} events, so its counts are too low.")
        return Snapshot(
            this_machine(),
            tally.vcpus(process.vcpu_threads(), process.vcpu_ids() or ()),
            f"trace-{tally.start_ns}",
            end_ns,
            end_ns - tally.start_ns,
            ("perf",),
            tuple(warnings),
            time.monotonic_ns(),
            tally.code() if isinstance(tally, CodeTally) else None,
        )


@contextmanager
def trace(process: LocalProcess, seconds: float, by_code: bool = False) -> Iterator[PerfTrace]:
    """Only this VM's threads are traced, so other VMs pay nothing."""
    if not shutil.which("perf"):
        raise CannotTraceError("perf is not installed")
    vcpu_threads = list(process.vcpu_threads())
    threads = vcpu_threads or process.threads()
    if not threads:
        raise KvmeterError("the VM has stopped")
    tally = CodeTally() if by_code else ExitTally()
    pages = 1 << max(_BUFFER_PAGES // len(threads), 16).bit_length() - 1
    argv = [
        *("perf", "record", "--output=-", "--no-bpf-event", "--per-thread", "--timestamp"),
        *("--clockid=monotonic", f"--mmap-pages={min(pages, _BUFFER_PAGES // 2)}"),
        # Given a process, perf does not mind a worker thread that ends meanwhile.
        f"--tid={','.join(map(str, threads))}" if vcpu_threads else f"--pid={process.pid}",
        *(f"--event=kvm:{name}" for name in tally.subscriptions),
        *("--", *_HOLD),
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with owned_process(argv, env=os.environ | {"LC_ALL": "C"}, **pipes) as perf:
        running = PerfTrace(perf, tally, _PATIENCE * seconds)
        try:
            running.wait_for_start()
            yield running
        finally:
            running.stop()
