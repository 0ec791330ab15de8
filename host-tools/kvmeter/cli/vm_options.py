# SPDX-License-Identifier: GPL-2.0-or-later
"""The options that name a running VM."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from kvmeter.cli.options import PATH, option_group, timeout_option
from kvmeter.counters.qmp_source import QmpSource
from kvmeter.vm.qmp import SILENCE_SECONDS, Qmp, open_qmp


@dataclass(frozen=True)
class RunningVm:
    qmp: Path
    timeout: float

    @contextmanager
    def connect(self) -> Iterator[tuple[Qmp, QmpSource]]:
        with open_qmp(self.qmp, self.timeout) as session:
            yield session, QmpSource(session)


vm_options = option_group(
    "vm",
    RunningVm,
    click.option("--qmp", type=PATH, required=True, metavar="SOCKET", help="The VM's QMP socket."),
    timeout_option(SILENCE_SECONDS, "How long the socket may be silent."),
)
