# SPDX-License-Identifier: GPL-2.0-or-later
import click

from kvmeter.attribution.wishes import CodeWishes
from kvmeter.cli.code_options import code_options
from kvmeter.cli.guest_options import guest_options
from kvmeter.cli.options import rows_format_option, timeout_option
from kvmeter.counters.counting import DEFAULT_SECONDS
from kvmeter.guests.count import count_guest
from kvmeter.guests.job import GuestJob


@click.command("count")
@guest_options
@click.option("--until", metavar="TEXT", help="Stop when the guest has printed this.")
@timeout_option(DEFAULT_SECONDS, "How long the guest may run.")
@code_options
@rows_format_option
def command(
    job: GuestJob, until: str | None, timeout: float, code: CodeWishes | None, output: str
) -> int:
    """Boot IMAGE, and print its counters when it has exited.

    IMAGE is a Multiboot image, a bzImage, or a guest of kvmeter's own, such as @linux or @counts.
    Without one, the guest boots from its first --disk.
    The status is 1 if the guest exits with a code other than 0.
    """
    if until == "":
        raise click.BadParameter("it is empty", param_hint="--until")
    return count_guest(job, until, timeout, output, code)
