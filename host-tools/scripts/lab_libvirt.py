# SPDX-License-Identifier: GPL-2.0-or-later
"""A real libvirtd in a lab, for benchmarks and tests."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from kvmeter.build.stack import Stack
from kvmeter.hosts.lab import Lab

_DRIVER = "/usr/lib/x86_64-linux-gnu/libvirt/connection-driver/libvirt_driver_qemu.so"
SOCKET = PurePosixPath("/run/libvirt/libvirt-sock")
# The lab has one user, and no control groups, namespaces or log daemon.
_SET_UP = """
mkdir -p /etc/libvirt /run /var/lib /var/log /var/cache; ln -s /run /var/run
echo root:x:0:0::/root:/bin/sh >/etc/passwd; echo root:x:0: >/etc/group
printf '%s\n' 'auth_unix_ro="none"' 'auth_unix_rw="none"' keepalive_interval=-1 \
    >/etc/libvirt/libvirtd.conf
printf '%s\n' 'user="root"' 'group="root"' 'namespaces=[]' 'cgroup_controllers=[]' \
    'security_driver="none"' 'stdio_handler="file"' seccomp_sandbox=0 dynamic_ownership=0 \
    >/etc/libvirt/qemu.conf
echo libvirt-qemu:x:1:1::/:/bin/sh >>/etc/passwd; echo libvirt-qemu:x:1: >>/etc/group
"""
_DOMAIN = """
<domain type='{kind}'>
  <name>{name}</name> <memory unit='MiB'>64</memory> <vcpu>1</vcpu>
  <os> <type machine='pc'>hvm</type> <kernel>/counts.flat</kernel> <cmdline>stay</cmdline> </os>
  <features> <acpi/> </features> {cpu}
  <devices>
    <emulator>/usr/local/bin/qemu-system-x86_64</emulator>
    <serial type='file'> <source path='/tmp/console'/> </serial>
    <controller type='usb' model='none'/> <memballoon model='none'/>
  </devices>
</domain>
"""


def libvirt_files(stack: Stack) -> dict[str, Path]:
    linked = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", _DRIVER], text=True))
    needed = [_DRIVER, "/usr/sbin/libvirtd", "/usr/share/libvirt/cpu_map", *linked]
    guest = {"/counts.flat": stack.bare_guests / "counts.flat"}
    return {path: Path(path) for path in needed} | guest


def domain_xml(name: str, kind: str = "kvm") -> str:
    cpu = "<cpu mode='host-passthrough'/>" if kind == "kvm" else ""
    return _DOMAIN.format(name=name, kind=kind, cpu=cpu)


@contextmanager
def libvirtd(lab: Lab, seconds: float) -> Iterator[None]:
    lab.output("sh", "-ec", _SET_UP)
    with lab.start(["sh", "-c", "exec libvirtd >/tmp/libvirtd.log 2>&1"], PurePosixPath("/")):
        lab.run(["sh", "-c", f"until [ -S {SOCKET} ]; do sleep 0.2; done"], seconds=seconds)
        yield
