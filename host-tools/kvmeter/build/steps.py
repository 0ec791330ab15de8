# SPDX-License-Identifier: GPL-2.0-or-later
"""Run a build's commands, with a log, progress, and the failing lines when one fails."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from kvmeter.cleanup import owned_process
from kvmeter.errors import KvmeterError
from kvmeter.progress import log

JOBS = f"-j{len(os.sched_getaffinity(0))}"
_PROGRESS_SECONDS = 20
_MAX_LOG_BYTES = 1 << 20
_FAILURE = re.compile(r"\berror\b[: ]|^E: |undefined|\*\*\*|^FAILED|not found", re.IGNORECASE)
# A calling make's flags and variables, or a caller's repository, must not steer our builds.
_INHERITED = re.compile(r"MAKE|MFLAGS|KBUILD_|KCONFIG_|GIT_(DIR|WORK_TREE|INDEX)|ARCH$|CROSS_COMP")


def clean_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _INHERITED.match(name)}
    return kept | {"LC_ALL": "C"}


def failing_lines(output: str) -> str:
    lines = output.splitlines()
    first = next((n for n, line in enumerate(lines) if _FAILURE.search(line)), None)
    chosen = lines[-20:] if first is None else lines[max(first - 2, 0) : first + 18]
    return "\n".join(line[:300] for line in chosen)


class Step:
    """One titled part of a build. Its commands run in `directory` and log to build.log there."""

    def __init__(
        self, title: str, directory: Path, failure: type[KvmeterError] = KvmeterError
    ) -> None:
        self.title = title
        self._failure = failure
        self.directory = directory
        self.log_path = directory / "build.log"
        # A directory that is built in again and again must not grow for good.
        if self.log_path.exists() and self.log_path.stat().st_size > _MAX_LOG_BYTES:
            self.log_path.unlink()
        self._started = time.monotonic()
        log.info("%s (log: %s)", title, self.log_path)

    def run(
        self, *argv: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> str:
        with self.log_path.open("ab", buffering=0) as output:
            output.write(os.fsencode(f"$ {shlex.join(map(str, argv))}\n"))
            start = output.tell()
            with owned_process(
                argv,
                cwd=cwd or self.directory,
                env=clean_environment() | dict(env or {}),
                stdout=output,
                stderr=output,
            ) as process:
                while process.returncode is None:
                    try:
                        process.wait(_PROGRESS_SECONDS)
                    except subprocess.TimeoutExpired:
                        self._show_progress(start)
        if process.returncode:
            raise self._failure(
                f"{self.title} failed: see {self.log_path}", failing_lines(self._output(start))
            )
        return self._output(start)

    def _output(self, start: int) -> str:
        return self.log_path.read_bytes()[start:].decode(errors="replace")

    def _show_progress(self, start: int) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        latest = self._output(start).rstrip().rpartition("\n")[2]
        log.info("  %d:%02d  %s", minutes, seconds, " ".join(latest.split())[:70])
