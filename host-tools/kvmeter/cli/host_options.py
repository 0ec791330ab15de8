# SPDX-License-Identifier: GPL-2.0-or-later
"""The options that choose sources and a host."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from kvmeter.build.kernel_config import read_fragment
from kvmeter.build.ready_kernel import ReadyKernel
from kvmeter.build.sources import LINUX, QEMU, Project, series_of_tree
from kvmeter.build.stack import Stack
from kvmeter.cli.options import PATH, Command, option_group
from kvmeter.errors import KvmeterError
from kvmeter.hosts.choose import AUTO, HostChoice
from kvmeter.hosts.kinds import KINDS, NATIVE
from kvmeter.hosts.kvm import KvmChoice, parse_parameters


def _stack(
    linux: str | None, qemu: str | None, linux_source: Path | None, qemu_source: Path | None
) -> Stack:
    for option, path in ((LINUX.option, linux_source), (QEMU.option, qemu_source)):
        if path and not path.exists():
            raise KvmeterError(f"{option} {path}: no such file or directory")
    linux = linux or series_of_tree(LINUX, linux_source) or Stack.linux
    qemu = qemu or series_of_tree(QEMU, qemu_source) or Stack.qemu
    return Stack(linux, qemu, linux_source, qemu_source)


def _series_option(project: Project, default: str) -> Callable[[Command], Command]:
    return click.option(
        f"--{project.name}",
        type=click.Choice(list(project.packages)),
        help=f"The version of {project.title}. The default is your tree's, or else {default}.",
    )


build_options = option_group(
    "stack",
    _stack,
    _series_option(LINUX, Stack.linux),
    _series_option(QEMU, Stack.qemu),
    click.option("--linux-source", type=PATH, help="A Linux tree or tarball to use, not Debian's."),
    click.option("--qemu-source", type=PATH, help="A QEMU tree or tarball to use, not Debian's."),
)


def _host(
    stack: Stack,
    host: str,
    kvm: str | None,
    kvm_param: tuple[str, ...],
    qemu_binary: str | None,
    debian_kernel: str | None,
    host_kernel: Path | None,
    host_modules: Path | None,
    kernel_config: Path | None,
    host_append: str | None,
    gdb: int | None,
) -> HostChoice:
    choice = HostChoice(stack, host, KvmChoice(kvm, parse_parameters(kvm_param)))
    if bool(host_kernel) != bool(host_modules):
        raise KvmeterError("--host-kernel and --host-modules go together: give both")
    if sum(map(bool, (debian_kernel, host_kernel, kernel_config))) > 1:
        raise KvmeterError(
            "--debian-kernel, --host-kernel and --kernel-config each choose the lab's kernel: "
            "give only one"
        )
    # This comes first, since it chooses another lab than the others do.
    if gdb:
        choice = choice.with_debugger(gdb)
    if debian_kernel:
        choice = choice.with_debian_kernel(debian_kernel)
    if host_kernel and host_modules:
        choice = choice.with_ready_kernel(ReadyKernel(host_kernel, host_modules))
    if kernel_config:
        choice = replace(choice.in_lab("--kernel-config"), own_config=read_fragment(kernel_config))
    if host_append:
        choice = choice.with_own_arguments(host_append)
    if qemu_binary is None:
        return choice
    if not (found := shutil.which(qemu_binary)):
        raise KvmeterError(f"--qemu-binary {qemu_binary}: there is no such program")
    choice = choice.if_auto(NATIVE)
    if choice.kind is not NATIVE:
        raise KvmeterError("--qemu-binary is for this machine: a lab brings its own QEMU")
    return replace(choice, qemu_binary=Path(found).absolute())


def host_options(command: Command) -> Command:
    own = option_group(
        "choice",
        _host,
        click.option(
            "--host",
            type=click.Choice([AUTO, *KINDS]),
            default=AUTO,
            help="Where KVM runs: on this machine (native) or in a lab. The default, auto, "
            "uses this machine if it can do the job, and otherwise the Intel lab.",
        ),
        click.option(
            "--kvm",
            type=click.Choice(["patched", "stock"]),
            help="The KVM that a lab loads, by default the patched one if the patches apply. "
            "On this machine, kvmeter only checks that it is the one that is loaded.",
        ),
        click.option(
            "--kvm-param",
            multiple=True,
            metavar="NAME=VALUE",
            help="A parameter of KVM's modules, such as ept=0. May be repeated.",
        ),
        click.option(
            "--debian-kernel",
            type=click.Choice(["6.1", "6.12"]),
            help="Boot the lab with Debian's own kernel, and by default with its stock KVM.",
        ),
        click.option(
            "--host-kernel",
            type=PATH,
            metavar="BZIMAGE",
            help="Boot the lab with this kernel, which is already built. Needs --host-modules.",
        ),
        click.option(
            "--host-modules",
            type=PATH,
            metavar="DIR",
            help="That kernel's build tree, or the directory where its modules are installed.",
        ),
        click.option(
            "--kernel-config",
            type=PATH,
            metavar="FRAGMENT",
            help="A file of Kconfig options with which to build the lab's kernel.",
        ),
        click.option(
            "--host-append",
            metavar="TEXT",
            help="More arguments for the lab's kernel, such as mitigations=auto.",
        ),
        click.option(
            "--gdb",
            type=click.IntRange(1, 65535),
            metavar="PORT",
            help="Once KVM is loaded, stop the lab and wait for gdb on this port of 127.0.0.1. "
            "Only the AMD lab can do this.",
        ),
        click.option(
            "--qemu-binary",
            metavar="PROGRAM",
            help="Use this installed, patched QEMU, and build none. Implies --host native.",
        ),
    )
    return build_options(own(command))
