# SPDX-License-Identifier: GPL-2.0-or-later
"""A lab that boots Debian's own kernel, and has dpkg, modprobe and systemd."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from debian.deb822 import Deb822
from kvmeter.build.cache import write_changed

# The one other module that links to kvm.ko.
KVMGT = ("kvmgt",)
# dpkg will not start without all of these.
_DPKG = ("dpkg", "dpkg-deb", "dpkg-split", "tar", "ldconfig", "start-stop-daemon")
_SYSTEMD = Path("/lib/systemd")
_LAB_SERVICE = """\
[Unit]
Wants=systemd-journald.service
[Service]
ExecStart=/init
"""


def system_program(name):
    """An ordinary user's PATH lacks sbin."""
    return Path(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"))


def installed(**versions):
    """dpkg's status file for these packages."""
    fields = {"Status": "install ok installed", "Architecture": "amd64"}
    fields |= {"Maintainer": "none", "Description": "none"}
    return "\n".join(
        Deb822({"Package": name, "Version": version} | fields).dump()
        for name, version in versions.items()
    )


def as_debian_host(spec, kernel, scratch, more_modules=(), **versions):
    """As far as dpkg and modprobe can tell, the lab has that kernel and these packages."""
    status = installed(**{"kmod": "1", f"linux-image-{kernel.release}": kernel.version}, **versions)
    empty = {"updates/.keep": b"", "info/.keep": b""}
    write_changed(scratch / "dpkg", {"status": status.encode()} | empty)
    modules = kernel.modules(f"kvm-{spec.kind}", *more_modules)
    files = {f"lib/modules/{kernel.release}/{place}": path for place, path in modules.items()}
    # Busybox's shell would run its own depmod, whatever PATH says.
    files |= {"var/lib/dpkg": scratch / "dpkg", "bin/sh": system_program("dash")}
    programs = tuple(map(system_program, (*_DPKG, "depmod", "modprobe")))
    return replace(spec, programs=spec.programs + programs, files=spec.files | files)


def under_systemd(spec, scratch):
    """systemd is the lab's first process, and starts only its journal and the lab's own init."""
    empty = ("etc/machine-id", "etc/default/.keep", "var/tmp/.keep", "run/.keep")
    own = {"etc/systemd/system/lab.service": _LAB_SERVICE.encode()} | dict.fromkeys(empty, b"")
    write_changed(scratch / "systemd", own)
    units = [*_SYSTEMD.glob("system/*.target"), *_SYSTEMD.glob("system/systemd-journald.s*")]
    parts = (_SYSTEMD / "systemd", _SYSTEMD / "systemd-journald", *units)
    files = {str(path): path for path in parts if not path.is_symlink()}
    # Since version 255, systemd starts each service through this program.
    files |= {str(path): path for path in _SYSTEMD.glob("systemd-executor")}
    return replace(
        spec,
        kernel_arguments=(f"rdinit={_SYSTEMD}/systemd", "systemd.unit=lab.service"),
        programs=spec.programs + tuple(map(system_program, ("systemctl", "journalctl"))),
        files=spec.files | files | {place: scratch / "systemd" / place for place in own},
    )
