# SPDX-License-Identifier: GPL-2.0-or-later
"""A kernel that the user has built or installed, for a lab to boot."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvmeter.build.cache import content_key, product, write_changed
from kvmeter.build.kernel import HeadersOnly
from kvmeter.build.kernel_modules import ModuleDirectory, module_info, read_module
from kvmeter.build.programs import build_module
from kvmeter.build.sources import Source
from kvmeter.errors import KvmeterError
from kvmeter.text import read_regular

# Offsets in a bzImage, from Linux's Documentation/arch/x86/boot.rst.
_SETUP, _MAGIC, _VERSION_POINTER = 0x200, 0x202, 0x20E
_MAX_SETUP_BYTES = 1 << 17
# The disk that carries the lab's channel. A kernel may also have these built in.
DISK_DRIVERS = ("ata_piix.ko", "sd_mod.ko")


@dataclass(frozen=True)
class ReadyKernel:
    image: Path
    # A build tree, or where the modules are installed.
    modules: Path

    @cached_property
    def release(self) -> str:
        setup = read_regular(self.image, _MAX_SETUP_BYTES, "--host-kernel")
        start = _SETUP + int.from_bytes(setup[_VERSION_POINTER : _VERSION_POINTER + 2], "little")
        release = re.match(rb"\d+\.\d+[!-~]*", setup[start:])
        if not setup.startswith(b"HdrS", _MAGIC) or not release:
            raise KvmeterError(
                f"--host-kernel {self.image} is not a bzImage, such as arch/x86/boot/bzImage"
            )
        return release[0].decode()

    @cached_property
    def _directory(self) -> ModuleDirectory:
        if not self.modules.is_dir():
            raise KvmeterError(f"--host-modules {self.modules}: no such directory")
        places = (self.modules / self.release, self.modules / "lib/modules" / self.release)
        return ModuleDirectory(next(filter(Path.is_dir, places), self.modules))

    @cached_property
    def variant(self) -> str:
        """Which KVM it has. This also checks that the image and the modules belong together."""
        if not (kvm := self._directory.files.get("kvm.ko")):
            raise KvmeterError(
                f"--host-modules {self.modules} has no kvm.ko: a lab loads KVM itself, so build "
                "the modules with CONFIG_KVM=m"
            )
        built_for = "".join(module_info(kvm, "vermagic")).partition(" ")[0]
        if built_for != self.release:
            raise KvmeterError(
                f"{kvm} is for Linux {built_for or '(unknown)'}, but {self.image} is {self.release}"
            )
        return "patched" if "timing:bool" in module_info(kvm, "parmtype") else "stock"

    @cached_property
    def _build_tree(self) -> Path | None:
        places = (self._directory.directory, self._directory.directory / "build")
        return next((p.absolute() for p in places if (p / "Module.symvers").is_file()), None)

    @property
    def vmlinux(self) -> Path | None:
        path = self._build_tree and self._build_tree / "vmlinux"
        return path if path and path.is_file() else None

    def lab_modules(self, vendor: str) -> list[Path]:
        """What a lab loads, in order. They are uncompressed, and all in one directory."""
        drivers = [name for name in DISK_DRIVERS if name in self._directory.files]
        found = self._directory.with_dependencies([*drivers, vendor])
        files = {name: read_module(path) for name, path in found.items()}
        out = product("modules", content_key(files), lambda d: write_changed(d, files), True)
        return [out / name for name in files]

    def own_module(self, sources: Path) -> Path:
        """One of ours, built against this kernel's headers."""
        if not (tree := self._build_tree):
            raise KvmeterError(f"{self.modules} is no build tree, and has no link to one")
        key = content_key(self.image.read_bytes(), (tree / "Module.symvers").read_bytes())
        kernel = HeadersOnly(Source(tree, self.release, key), tree, key, transient=True)
        return build_module(kernel, sources)
