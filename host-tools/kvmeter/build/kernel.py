# SPDX-License-Identifier: GPL-2.0-or-later
"""The kernel of the labs and the Linux guest."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.cache import Files, content_key, empty_directory, locked, product
from kvmeter.build.overlay import lay_over
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.build.steps import JOBS, Step
from kvmeter.errors import KvmeterError

_OPTION = re.compile(r"-?(CONFIG_|# CONFIG_\w+ is not set)")
_INTERMEDIATES = shutil.ignore_patterns("*.o", "*.a", ".*.cmd", ".tmp_*", "source")
TOOLS = ("gcc", "make", "bc", "bison", "flex", "lz4", "perl", "pkg-config", "libelf")


@dataclass(frozen=True)
class Kernel:
    source: Source
    objects: Path
    key: str
    make_options: tuple[str, ...] = ()

    def make_external(self, directory: Path) -> tuple[str | Path, ...]:
        """The command that builds the modules of `directory` for this kernel."""
        places = ("-C", self.source.tree, f"O={self.objects}", f"M={directory}")
        return ("make", *places, *self.make_options)

    @property
    def image(self) -> Path:
        return self.objects / "arch/x86/boot/bzImage"

    @property
    def stock_modules(self) -> Path:
        return self.objects / "arch/x86/kvm"

    @property
    def kvm_dependencies(self) -> tuple[Path, ...]:
        return (self.objects / "virt/lib/irqbypass.ko",)


def config_options(fragments: tuple[str, ...], series: str) -> list[str]:
    """The lines of each NAME.config, as NAME-SERIES.config amends them if there is one."""
    lines = []
    for name in fragments:
        lines += Path(__file__).with_name(f"{name}.config").read_text().splitlines()
        if (amendment := Path(__file__).with_name(f"{name}-{series}.config")).exists():
            lines += amendment.read_text().splitlines()
    options = list(filter(_OPTION.match, lines))
    return [line for line in options if line[0] != "-" and f"-{line}" not in options]


def _key(source: Source, fragments: tuple[str, ...], variant: Files | str) -> str:
    return content_key(source.key, *config_options(fragments, source.series), variant)


def _configure(step: Step, make: tuple[str, ...], source: Source, options: list[str]) -> None:
    config, wanted = step.directory / "objects/.config", step.directory / "wanted.config"
    step.run(*make, "tinyconfig")
    wanted.write_text("\n".join([*options, ""]))
    merge = source.tree / "scripts/kconfig/merge_config.sh"
    step.run(merge, "-m", "-O", config.parent, config, wanted)
    step.run(*make, "olddefconfig")
    if lost := sorted(set(options) - set(config.read_text().splitlines())):
        raise KvmeterError(f"Linux {source.release} did not take {', '.join(lost)}")


@contextmanager
def configured_kernel(
    title: str, source: Source, fragments: tuple[str, ...], patched: Files
) -> Iterator[tuple[Step, tuple[str, ...]]]:
    """The build tree that all kernels of these fragments share, and the make that builds in it."""
    require(*TOOLS)
    key = _key(source, fragments, patched)
    with locked(f"kernel-work-{content_key(source.key, *fragments)}") as work:
        step = Step(title, work)
        tree, stamp = work / "tree", work / "configured-with"
        if not (work / "linked").exists():
            step.run("cp", "-alT", source.tree, empty_directory(tree))
            (work / "linked").touch()
        lay_over(tree, patched, source.tree)
        make = ("make", "-C", str(tree), f"O={work / 'objects'}")
        if not stamp.exists() or stamp.read_text() != key:
            stamp.unlink(missing_ok=True)
            _configure(step, make, source, config_options(fragments, source.series))
            stamp.write_text(key)
        yield step, make


def _keep_objects(step: Step, out: Path) -> None:
    empty_directory(out / "objects").rmdir()
    objects = step.directory / "objects"
    shutil.copytree(objects, out / "objects", symlinks=True, ignore=_INTERMEDIATES)


def build_kernel(source: Source, fragments: tuple[str, ...], patched: Files) -> Kernel:
    """Kernels that differ only in `patched` share a build tree, so the second is quick."""
    key = _key(source, fragments, patched)

    def build(out: Path) -> None:
        title = f"Building Linux {source.release}{', patched' if patched else ''}"
        with configured_kernel(title, source, fragments, patched) as (step, make):
            identity = {"KBUILD_BUILD_USER": "kvmeter", "KBUILD_BUILD_HOST": "lab"}
            step.run(*make, JOBS, "bzImage", "modules", env=identity)
            _keep_objects(step, out)

    return Kernel(source, product("kernel", key, build) / "objects", key)


def prepare_kernel(source: Source, fragments: tuple[str, ...]) -> Kernel:
    """Only what modules are compiled against: it has no image, and no symbols to link them to."""
    key = _key(source, fragments, "prepared")

    def build(out: Path) -> None:
        title = f"Preparing Linux {source.release}"
        with configured_kernel(title, source, fragments, {}) as (step, make):
            step.run(*make, JOBS, "modules_prepare")
            _keep_objects(step, out)

    objects = product("kernel", key, build) / "objects"
    return Kernel(source, objects, key, make_options=("KBUILD_MODPOST_WARN=1",))
