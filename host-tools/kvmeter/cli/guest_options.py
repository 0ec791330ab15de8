# SPDX-License-Identifier: GPL-2.0-or-later
"""The options that describe a guest."""

from pathlib import Path

import click

from kvmeter.cli.host_options import host_options
from kvmeter.cli.options import PATH, Command, mask_option, mebibytes, option_group, trap_option
from kvmeter.errors import KvmeterError
from kvmeter.guests.job import GuestJob
from kvmeter.hosts.choose import HostChoice
from kvmeter.progress import log
from kvmeter.vm.devices import DISK_BUSES, IDE_DISKS, NIC_MODELS, Disk
from kvmeter.vm.image import own_guest
from kvmeter.vm.spec import GuestSpec


def _one_each(option: str, values: tuple[str, ...], devices: int) -> tuple[str, ...]:
    if len(values) not in (1, devices):
        raise KvmeterError(f"give {option} once for all, or once for each of the {devices}")
    return values * (devices // len(values))


def _disks(paths: tuple[Path, ...], buses: tuple[str, ...], write: bool) -> tuple[Disk, ...]:
    buses = _one_each("--disk-bus", buses, len(paths))
    if buses.count("ide") > IDE_DISKS:
        raise KvmeterError(f"IDE has room for {IDE_DISKS} disks: choose another --disk-bus")
    return tuple(Disk(path, bus, write) for path, bus in zip(paths, buses, strict=True))


def _guest(
    choice: HostChoice,
    image: str | None,
    cpu: str,
    smp: int,
    memory: str,
    append: str,
    initrd: Path | None,
    traps: tuple[str, ...],
    timing: bool,
    mask: tuple[str, ...] | None,
    regions: bool,
    disk: tuple[Path, ...],
    disk_bus: tuple[str, ...],
    write_disk: bool,
    nic: int,
    nic_model: tuple[str, ...],
    qemu_arg: tuple[str, ...],
    dry_run: bool,
) -> GuestJob:
    memory_mib = mebibytes(memory)
    if (traps or timing) and choice.kvm.variant == "stock":
        raise KvmeterError(
            f"{'--trap' if traps else '--timing'} needs the patched KVM: drop --kvm stock"
        )
    if (traps or timing) and choice.patch_obstacle:
        # Or a lab would first be built without the patches.
        choice = choice.with_kvm("patched")
    if image is None and not disk:
        raise KvmeterError("nothing to boot: give an IMAGE, or a --disk with a boot loader")
    if not disk and (disk_bus or write_disk):
        raise KvmeterError(f"{'--disk-bus' if disk_bus else '--write-disk'} needs --disk")
    disks = _disks(disk, disk_bus or ("ide" if image == "@linux" else "virtio",), write_disk)
    nics = _one_each("--nic-model", nic_model or ("virtio",), nic or len(nic_model))
    if image == "@linux" and (nics or set(disk_bus) - {"ide"}):
        log.info("@linux has a driver only for IDE disks. @debian has the others.")
    path, own_initrd = disk[0] if image is None else Path(image), None
    if image and image.startswith("@") and not path.exists():
        path, own_initrd = own_guest(choice.stack, image[1:])
    spec = GuestSpec(
        path,
        initrd or own_initrd,
        append,
        cpu,
        smp,
        memory_mib=memory_mib,
        traps=traps,
        timing=timing,
        mask=mask or (),
        regions=regions,
        qemu_options=qemu_arg,
        disks=disks,
        nics=nics,
    )
    spec.check()
    return GuestJob(choice, spec, dry_run)


def guest_options(command: Command) -> Command:
    own = option_group(
        "job",
        _guest,
        click.argument("image", required=False),
        click.option("--cpu", default=GuestSpec.cpu, show_default=True, help="QEMU's -cpu."),
        click.option(
            "--smp",
            type=click.IntRange(1, 255),
            default=1,
            show_default=True,
            help="The number of vCPUs.",
        ),
        click.option(
            "--memory",
            default=f"{GuestSpec.memory_mib}M",
            show_default=True,
            help="The guest's memory.",
        ),
        click.option("--append", default="", help="The guest's command line."),
        click.option("--initrd", type=PATH, help="An initrd, or a Multiboot module."),
        trap_option("Make these events exit, to count them: cr3,invpcid,invlpg. Slows the guest."),
        click.option("--timing", is_flag=True, help="Time the host's handling of each exit."),
        mask_option("CPUID features to hide."),
        click.option("--regions", is_flag=True, help="Let the guest mark regions to count."),
        click.option(
            "--disk",
            type=PATH,
            multiple=True,
            metavar="FILE",
            help="A raw disk image, or NAME.qcow2. The file is not changed. May be repeated.",
        ),
        click.option(
            "--disk-bus",
            type=click.Choice(DISK_BUSES),
            multiple=True,
            help="The bus of all disks, or of each in turn. By default virtio, or ide for @linux.",
        ),
        click.option("--write-disk", is_flag=True, help="Keep the guest's writes in the files."),
        click.option(
            "--nic",
            count=True,
            help="Add a network card that reaches only the guest's other cards. May be repeated.",
        ),
        click.option(
            "--nic-model",
            type=click.Choice(list(NIC_MODELS)),
            multiple=True,
            help="The model of all cards, or of each in turn. By default virtio. Implies --nic.",
        ),
        click.option(
            "--qemu-arg",
            multiple=True,
            metavar="WORD",
            help="One more word for QEMU's command line. May be repeated.",
        ),
        click.option("--dry-run", is_flag=True, help="Only print a command that runs the guest."),
    )
    return host_options(own(command))
