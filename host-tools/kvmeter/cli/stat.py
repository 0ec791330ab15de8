# SPDX-License-Identifier: GPL-2.0-or-later
from pathlib import Path

import click

from kvmeter.attribution.wishes import CodeWishes
from kvmeter.cli.code_options import code_options
from kvmeter.cli.options import PATH, rows_format_option, seconds
from kvmeter.cli.vm_options import ABOUT_VMS, selection_options, tracer_options
from kvmeter.counters.selection import Selection
from kvmeter.counters.tracers import Wishes
from kvmeter.monitor.stat import Stat, print_recording


def _refuse_if(mistakes: dict[str, object]) -> None:
    for message, is_made in mistakes.items():
        if is_made:
            raise click.UsageError(message)


class _TakesCommand(click.Command):
    """Keeps the words after -- apart from the names of VMs, which click would not."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["argv"] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND]"]


@click.command("stat", cls=_TakesCommand, epilog=ABOUT_VMS)
@selection_options
@click.option("--interval", type=seconds, metavar="SECONDS", help="Print rates over this time.")
@click.option(
    "--count", type=click.IntRange(0), metavar="N", help="How many intervals. 0 means no end [1]."
)
@tracer_options
@code_options
@click.option("--record", type=PATH, metavar="FILE", help="Also save each reading to a new file.")
@click.option("--overwrite", is_flag=True, help="Let --record replace a file.")
@click.option("--replay", type=PATH, metavar="FILE", help="Print a recording, not running VMs.")
@click.option("--regions", "with_regions", is_flag=True, help="Also print the guest's regions.")
@rows_format_option
def command(
    selection: Selection,
    interval: float | None,
    count: int | None,
    wishes: Wishes,
    code: CodeWishes | None,
    record: Path | None,
    overwrite: bool,
    replay: Path | None,
    with_regions: bool,
    output: str,
) -> int:
    """Print the counters of running VMs.

    It prints totals by default, rates with --interval, and with a COMMAND what the VMs add while
    that runs. It needs no patches. The status is 1 if COMMAND fails, and 2 if a VM cannot be read.
    """
    argv = click.get_current_context().meta["argv"]
    is_difference, traces = bool(interval or argv), any(wishes.values())
    if replay:
        live = (
            not selection.everything or is_difference or record or with_regions or count or traces
        )
        _refuse_if({"--replay takes no other option than --format": live or code})
        print_recording(replay, output)
        return 0
    _refuse_if(
        {
            "give --interval or a command, not both": interval and argv,
            "--count needs --interval": count is not None and not interval,
            "--overwrite needs --record": overwrite and not record,
            "a tracer sees only what happens while it runs: add --interval or a command": (
                traces and not is_difference
            ),
            "--by-code sees only what happens while it runs: add --interval or a command": (
                code and not is_difference
            ),
            "--regions goes only with the totals of one VM, unrecorded": (
                with_regions and (is_difference or record or not selection.is_single)
            ),
        }
    )
    stat = Stat(selection, wishes, output, interval, 1 if count is None else count, argv, code)
    return stat.run(record, overwrite, with_regions)
