# SPDX-License-Identifier: GPL-2.0-or-later
from pathlib import Path

import click

from kvmeter.cli.host_options import host_options
from kvmeter.cli.options import (
    PATH,
    Command,
    format_option,
    mebibytes,
    option_group,
    timeout_option,
)
from kvmeter.guests.lab_exec import LabRequest, run_in_lab, shell_in_lab
from kvmeter.hosts.choose import HostChoice
from kvmeter.hosts.lab_image import LabSpec


def _request(
    choice: HostChoice,
    copies: tuple[Path, ...],
    fetch: tuple[str, ...],
    with_kvmeter: bool,
    smp: int,
    memory: str,
) -> LabRequest:
    return LabRequest(choice, copies, fetch, with_kvmeter, smp, mebibytes(memory))


def _lab_options(command: Command) -> Command:
    own = option_group(
        "request",
        _request,
        click.option(
            "--copy",
            "copies",
            type=PATH,
            multiple=True,
            help="A file or directory to put in the working directory in the lab. "
            "A program gets its libraries.",
        ),
        click.option(
            "--fetch",
            multiple=True,
            metavar="FILE",
            help="A file of the lab to bring here afterwards.",
        ),
        click.option(
            "--smp",
            type=click.IntRange(1),
            default=1,
            show_default=True,
            help="The number of CPUs that the lab has.",
        ),
        click.option(
            "--memory",
            default=f"{LabSpec.memory_mib}M",
            show_default=True,
            help="The lab's memory.",
        ),
        click.option(
            "--with-kvmeter", is_flag=True, help="Put Python and kvmeter itself in the lab."
        ),
    )
    return host_options(own(command))


@click.group("lab")
def command() -> None:
    """Use an emulated host."""


@command.command("exec", context_settings={"allow_interspersed_args": False})
@_lab_options
@timeout_option(600, "How long COMMAND may run.")
@format_option
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True)
def execute(request: LabRequest, timeout: float, output: str, argv: tuple[str, ...]) -> int:
    """Run COMMAND in a lab, with KVM loaded, and exit with its status.

    The lab has busybox and the patched qemu-system-x86_64.
    """
    return run_in_lab(request, timeout, output, argv)


@command.command("shell")
@_lab_options
def shell(request: LabRequest) -> int:
    """Open an interactive shell in a lab, with KVM loaded, and exit with its status.

    Ctrl-C and Ctrl-Z go to the job in the lab. Ctrl-] stops the lab itself.
    """
    return shell_in_lab(request)
