# SPDX-License-Identifier: GPL-2.0-or-later
import click

from kvmeter.cli.options import format_option
from kvmeter.cli.vm_options import RunningVm, vm_options
from kvmeter.report.counters_json import print_json
from kvmeter.report.settings import print_mask
from kvmeter.vm import control
from kvmeter.vm.names import parse_features


@click.command("cpuid")
@vm_options
@click.option(
    "--mask", multiple=True, metavar="FEATURES", help="Hide these, such as pcid,invpcid; or none."
)
@click.option("--reset", is_flag=True, help="Reset the guest, as its reset button would.")
@format_option
def command(vm: RunningVm, mask: tuple[str, ...], reset: bool, output: str) -> None:
    """Show or change which CPUID features a running VM hides.

    A new mask replaces the old one, and takes effect at the next reset.
    """
    features = parse_features(",".join(mask)) if mask else None
    with vm.connect() as (qmp, source):
        if features is not None:
            control.set_mask(qmp, features)
        if reset:
            control.reset(qmp)
        state = control.query(qmp)
    if output == "json":
        epoch = str(state["epoch"])
        print_json({"host": source.host.to_json(), "epoch": epoch, **state["cpuid-mask"]})
    else:
        print_mask(state["cpuid-mask"])
