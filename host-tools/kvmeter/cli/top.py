# SPDX-License-Identifier: GPL-2.0-or-later
import click

from kvmeter.attribution.wishes import CodeWishes
from kvmeter.cli.code_options import top_code_options
from kvmeter.cli.options import seconds
from kvmeter.cli.vm_options import ABOUT_VMS, selection_options, tracer_options
from kvmeter.counters.selection import Selection
from kvmeter.counters.tracers import Wishes
from kvmeter.monitor.top import top
from kvmeter.monitor.top_screen import SORT_KEYS


@click.command("top", epilog=ABOUT_VMS)
@selection_options
@click.option(
    "--interval", type=seconds, default=1, metavar="SECONDS", help="The time between readings [1]."
)
@click.option("--sort", type=click.Choice(SORT_KEYS), default="exits", show_default=True)
@tracer_options
@top_code_options
def command(
    selection: Selection, interval: float, sort: str, wishes: Wishes, code: CodeWishes | None
) -> None:
    """Watch running VMs, their vCPUs and the reasons for their exits.

    Keys: s changes the order and r reverses it, the arrows choose a VM and a vCPU, q quits.
    The key c shows the guest code behind the reasons, and n keeps to one reason after another.
    """
    top(selection, interval, sort, wishes, code)
