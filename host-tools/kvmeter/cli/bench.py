# SPDX-License-Identifier: GPL-2.0-or-later
import click

from kvmeter.bench.entry_costs import GROUPS, MAX_SAMPLES, run_benchmarks
from kvmeter.bench.render import print_costs
from kvmeter.cli.host_options import host_options
from kvmeter.cli.options import mask_option, rows_format_option, timeout_option
from kvmeter.hosts.choose import HostChoice


@click.command("bench")
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@host_options
@click.option(
    "--samples",
    type=click.IntRange(1, MAX_SAMPLES),
    help="How often to time each case. The default is 1000, or 100 with --by-function.",
)
@click.option(
    "--by-function",
    is_flag=True,
    help="Also show the host's instructions and costly operations by function. Needs a lab.",
)
@mask_option("CPUID features to hide.")
@timeout_option(900, "How long the guest may run.")
@rows_format_option
def command(
    groups: tuple[str, ...],
    choice: HostChoice,
    samples: int | None,
    by_function: bool,
    mask: tuple[str, ...] | None,
    timeout: float,
    output: str,
) -> None:
    """Time system calls, page faults, CR3 writes and exits in a bare guest.

    Name some groups of cases to run only those. Nothing is trapped.
    """
    samples = samples or (100 if by_function else 1000)
    print_costs(run_benchmarks(choice, groups, samples, mask or (), timeout, by_function), output)
