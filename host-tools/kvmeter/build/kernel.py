# SPDX-License-Identifier: GPL-2.0-or-later
"""The kernel of the labs and the Linux guest."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.cache import Files, content_key, empty_directory, locked, product
from kvmeter.build.overlay import lay_over
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.build.steps import JOBS, Step
from kvmeter.errors import KvmeterError

_OPTION = re.compile(r"CONFIG_|# CONFIG_\w+ is not set")
_INTERMEDIATES = shutil.ignore_patterns("*.o", "*.a", ".*.cmd", ".tmp_*", "source")
TOOLS = ("gcc", "make", "bc", "bison", "flex", "lz4", "perl", "pkg-config", "libelf")


@dataclass(frozen=True)
class Kernel:
    source: Source
    objects: Path
    key: str

    def make_external(self, directory: Path) -> tuple[str | Path, ...]:
        """The command that builds the modules of `directory` for this kernel."""
        return ("make", "-C", self.source.tree, f"O={self.objects}", f"M={directory}")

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


def _configure(step: Step, make: tuple[str, ...], source: Source, options: list[str]) -> None:
    config, wanted = step.directory / "objects/.config", step.directory / "wanted.config"
    step.run(*make, "tinyconfig")
    wanted.write_text("\n".join([*options, ""]))
    merge = source.tree / "scripts/kconfig/merge_config.sh"
    step.run(merge, "-m", "-O", config.parent, config, wanted)
    step.run(*make, "olddefconfig")
    if lost := sorted(set(options) - set(config.read_text().splitlines())):
        raise KvmeterError(f"Linux {source.release} did not take {', '.join(lost)}")


def build_kernel(source: Source, fragments: tuple[str, ...], patched: Files) -> Kernel:
    """Kernels that differ only in `patched` share a build tree, so the second is quick."""
    options = _options(fragments)
    key = content_key(source.key, *options, patched)

    def build(out: Path) -> None:
        require(*TOOLS)
        with locked(f"kernel-work-{content_key(source.key, *fragments)}") as work:
            step = Step(f"Building Linux {source.release}{', patched' if patched else ''}", work)
            tree, objects, stamp = work / "tree", work / "objects", work / "configured-with"
            if not (work / "linked").exists():
                step.run("cp", "-alT", source.tree, empty_directory(tree))
                (work / "linked").touch()
            lay_over(tree, patched, source.tree)
            make = ("make", "-C", str(tree), f"O={objects}")
            if not stamp.exists() or stamp.read_text() != key:
                stamp.unlink(missing_ok=True)
                _configure(step, make, source, options)
                stamp.write_text(key)
            identity = {"KBUILD_BUILD_USER": "kvmeter", "KBUILD_BUILD_HOST": "lab"}
            step.run(*make, JOBS, "bzImage", "modules", env=identity)
            empty_directory(out / "objects").rmdir()
            shutil.copytree(objects, out / "objects", symlinks=True, ignore=_INTERMEDIATES)

    return Kernel(source, product("kernel", key, build) / "objects", key)
