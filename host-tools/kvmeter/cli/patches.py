# SPDX-License-Identifier: GPL-2.0-or-later
from pathlib import Path

import click

from kvmeter.build import patch_workflow
from kvmeter.build.patch_queue import PatchQueue
from kvmeter.build.sources import Source
from kvmeter.build.stack import Stack
from kvmeter.cli.host_options import build_options
from kvmeter.cli.options import PATH
from kvmeter.progress import log

# Our files get no entry in upstream's MAINTAINERS, which is all that this one asks.
_KERNEL_STYLE = ("--ignore=FILE_PATH_CHANGES",)
_CHECKPATCH = {"kvm": _KERNEL_STYLE, "qemu": (), "guest": _KERNEL_STYLE}
_queue_argument = click.argument(
    "name", metavar="|".join(_CHECKPATCH), type=click.Choice(list(_CHECKPATCH))
)
_directory_argument = click.argument("directory", type=PATH)


def _queue(stack: Stack, name: str) -> PatchQueue:
    if name == "guest":
        return stack.guest_queue
    return stack.kvm_queue if name == "kvm" else stack.qemu_queue


def _source(stack: Stack, name: str) -> Source:
    if name == "guest":
        return stack.with_switches.pristine_linux
    return stack.pristine_linux if name == "kvm" else stack.pristine_qemu


@click.group("patches")
def command() -> None:
    """Edit, export and check the patch queues."""


@command.command("open")
@_queue_argument
@_directory_argument
@build_options
def open_tree(name: str, directory: Path, stack: Stack) -> None:
    """Make DIRECTORY a git tree of the source, with a commit for each patch."""
    source = _source(stack, name)
    log.info("Making a work tree in %s", directory)
    patch_workflow.open_work_tree(_queue(stack, name), source, directory)
    print(directory)


@command.command("refresh")
@_queue_argument
@_directory_argument
@build_options
def refresh(name: str, directory: Path, stack: Stack) -> None:
    """Write the commits of the work tree in DIRECTORY back to the queue."""
    patch_workflow.refresh(_queue(stack, name), directory)


@command.command("export")
@_queue_argument
@_directory_argument
@build_options
def export(name: str, directory: Path, stack: Stack) -> None:
    """Write a self-contained series for git am to DIRECTORY."""
    for path in patch_workflow.export(_queue(stack, name), _source(stack, name), directory):
        print(path)


@command.command("check")
@_queue_argument
@build_options
def check(name: str, stack: Stack) -> int:
    """Run the project's checkpatch on the series, and look for files that it does not list."""
    queue = _queue(stack, name)
    problems = patch_workflow.check(queue, _source(stack, name), _CHECKPATCH[name])
    print("\n".join(problems) or f"{queue.root.name}: {len(queue.patches)} patches are clean")
    return 1 if problems else 0
