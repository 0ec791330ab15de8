# SPDX-License-Identifier: GPL-2.0-or-later
import click

from kvmeter.build.stack import Stack
from kvmeter.cli.host_options import build_options
from kvmeter.cli.options import format_option
from kvmeter.report.counters_json import print_json
from kvmeter.report.terminal import print_table


@click.command("build")
@build_options
@format_option
def command(stack: Stack, output: str) -> None:
    """Build the patched KVM and QEMU, a kernel and the guests, and say where they are."""
    releases = stack.prepare()
    paths = {
        "kernel": stack.kernel.image,
        "kernel_with_switches": stack.with_switches.kernel.image,
        "kvm_stock": stack.kernel.stock_modules,
        "kvm_patched": stack.patched_modules,
        "qemu": stack.qemu_program,
        "bare_guests": stack.bare_guests,
        "linux_programs": stack.linux_programs / "bin",
        "linux_initrd": stack.linux_initrd,
    }
    if output == "json":
        print_json({"releases": releases, "paths": {n: str(p) for n, p in paths.items()}})
    else:
        rows = [[f"{name} release", release] for name, release in releases.items()]
        print_table(["what", "is"], rows + [[n, str(p)] for n, p in paths.items()], left=2)
