# SPDX-License-Identifier: GPL-2.0-or-later
from pathlib import Path

import click

from kvmeter.attribution.wishes import CodeWishes
from kvmeter.cli.code_options import doctor_code_options
from kvmeter.cli.options import PATH, Decorator, format_option, option_group, seconds
from kvmeter.cli.vm_options import ABOUT_VMS, selection_options, tracer_options
from kvmeter.counters.live import Selection
from kvmeter.counters.tracers import Wishes
from kvmeter.doctor.consultation import consult
from kvmeter.doctor.evidence.files import Files
from kvmeter.doctor.evidence.paste import LIMIT_MIB


def _file_option(name: str, help_text: str) -> Decorator:
    return click.option(name, type=PATH, multiple=True, metavar="FILE", help=help_text)


_file_options = option_group(
    "files",
    Files,
    _file_option(
        "--guest-info",
        "The guest's /proc/cpuinfo, lscpu or vulnerabilities. Give two to compare their flags.",
    ),
    _file_option("--host-info", "The same files from the host, and from any migration target."),
    _file_option(
        "--exits",
        "Output of perf kvm stat report, perf stat, kvm_stat, kvmexit, virsh domstats, "
        "query-stats, info stats vcpu or kvmeter stat --record, or lines from dmesg or top -H.",
    ),
    _file_option(
        "--config", "libvirt XML, a Proxmox configuration, a QEMU command or script, or nova.conf."
    ),
    click.option(
        "--duration",
        type=seconds,
        metavar="SECONDS",
        help="The time that --exits covers, if the file does not say.",
    ),
)


@click.command(
    "doctor",
    epilog=f"{ABOUT_VMS} With files and no VM, only the files are read. Each FILE option may be "
    f"repeated. A file may be - for standard input, and may hold at most {LIMIT_MIB} MiB. The exit "
    "status is 0 with no findings, 1 with some, and 2 if the evidence could not be read.",
)
@_file_options
@selection_options
@click.option(
    "--interval", type=seconds, default=3, metavar="SECONDS", help="How long to watch a VM [3]."
)
@tracer_options
@doctor_code_options
@click.option(
    "--experiment",
    type=PATH,
    metavar="FILE",
    help="Write an experiment that tries each flag in which two guests differ.",
)
@format_option
def command(
    files: Files,
    selection: Selection,
    interval: float,
    wishes: Wishes,
    code: CodeWishes | None,
    experiment: Path | None,
    output: str,
) -> int:
    """Say why a VM is slow and what to change, from the running VM or from pasted evidence."""
    return int(consult(files, selection, interval, wishes, experiment, output, code))
