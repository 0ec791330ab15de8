# SPDX-License-Identifier: GPL-2.0-or-later
"""The kernel of the labs and the Linux guest, built from unpatched source."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.cache import content_key, product, write_changed
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.build.steps import JOBS, Step
from kvmeter.errors import KvmeterError

_OPTION = re.compile(r"CONFIG_|# CONFIG_\w+ is not set")
TOOLS = ("gcc", "make", "bc", "bison", "flex", "lz4", "perl", "pkg-config", "libelf")


@dataclass(frozen=True)
class Kernel:
    source: Source
    objects: Path
    key: str

    @property
    def image(self) -> Path:
        return self.objects / "arch/x86/boot/bzImage"

    @property
    def stock_modules(self) -> Path:
        return self.objects / "arch/x86/kvm"

    @property
    def kvm_dependencies(self) -> tuple[Path, ...]:
        return (self.objects / "virt/lib/irqbypass.ko",)


def _options(fragments: tuple[str, ...]) -> list[str]:
    texts = (Path(__file__).with_name(f"{name}.config").read_text() for name in fragments)
    return [line for text in texts for line in text.splitlines() if _OPTION.match(line)]


def build_kernel(source: Source, fragments: tuple[str, ...]) -> Kernel:
    options = _options(fragments)
    key = content_key(source.key, *options)

    def build(out: Path) -> None:
        require(*TOOLS)
        step = Step(f"Building Linux {source.release}", out)
        make = ("make", "-C", str(source.tree), f"O={out}/objects")
        config = out / "objects/.config"
        if not (out / "configured").exists():
            step.run(*make, "tinyconfig")
            write_changed(out, {"wanted.config": "\n".join([*options, ""]).encode()})
            merge = source.tree / "scripts/kconfig/merge_config.sh"
            step.run(merge, "-m", "-O", config.parent, config, out / "wanted.config")
            step.run(*make, "olddefconfig")
            if lost := sorted(set(options) - set(config.read_text().splitlines())):
                raise KvmeterError(f"Linux {source.release} did not take {', '.join(lost)}")
            (out / "configured").touch()
        identity = {"KBUILD_BUILD_USER": "kvmeter", "KBUILD_BUILD_HOST": "lab"}
        step.run(*make, JOBS, "bzImage", "modules", env=identity)

    return Kernel(source, product("kernel", key, build) / "objects", key)
