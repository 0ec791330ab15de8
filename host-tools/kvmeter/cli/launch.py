# SPDX-License-Identifier: GPL-2.0-or-later
from pathlib import Path

import click

from kvmeter.cli.guest_options import guest_options
from kvmeter.cli.options import PATH, format_option, timeout_option
from kvmeter.guests.job import GuestJob
from kvmeter.guests.launch import launch


@click.command("launch")
@guest_options
@click.option("--qmp", type=PATH, required=True, metavar="SOCKET", help="Where to offer QMP.")
@click.option("--serial", type=PATH, help="Write the guest's console here, not to the output.")
@click.option("--paused", is_flag=True, help="Wait for QMP's cont before the first instruction.")
@timeout_option(None, "How long the guest may run.")
@format_option
def command(
    job: GuestJob, qmp: Path, serial: Path | None, paused: bool, timeout: float | None, output: str
) -> int:
    """Boot IMAGE with a QMP socket, and stay until the guest exits or a signal comes.

    IMAGE is a Multiboot image, a bzImage, or a guest of kvmeter's own, such as @linux or @counts.
    Without one, the guest boots from its first --disk.
    """
    return launch(job, qmp, serial, paused, timeout, output)
