# SPDX-License-Identifier: GPL-2.0-or-later
import click

from kvmeter.cli.options import rows_format_option
from kvmeter.cli.vm_options import vm_options
from kvmeter.counters.running_vm import Vm
from kvmeter.report.counters_csv import print_csv
from kvmeter.report.counters_json import print_json, regions_json, snapshot_json
from kvmeter.report.counters_table import print_regions, print_snapshot


@click.command("stat")
@vm_options
@click.option("--regions", "with_regions", is_flag=True, help="Also the regions that it marked.")
@rows_format_option
def command(vm: Vm, with_regions: bool, output: str) -> None:
    """Print a running VM's counters. Works on a stock QEMU and a stock KVM too."""
    snapshot = vm.snapshot()
    regions = vm.regions() if with_regions else None
    if output == "json":
        print_json(snapshot_json(snapshot) | (regions_json(regions) if regions else {}))
    elif output == "csv":
        print_csv(snapshot, regions)
    else:
        print_snapshot(snapshot)
        if regions:
            print_regions(regions, snapshot.host)
