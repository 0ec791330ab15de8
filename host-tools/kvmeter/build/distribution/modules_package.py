# SPDX-License-Identifier: GPL-2.0-or-later
"""The patched KVM as a package that goes beside the modules of a distribution's kernel."""

from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.cache import Files, content_key, data_directory, product
from kvmeter.build.distribution.deb import ControlFile, pack
from kvmeter.build.distribution.headers import Headers, series_of
from kvmeter.build.distribution.signing import Signer
from kvmeter.build.distribution.symbol_versions import changed_exports, warn_of_other_modules
from kvmeter.build.kernel import HeadersOnly, Kernel
from kvmeter.build.kernel_modules import MODULES
from kvmeter.build.kvm_modules import modules_from
from kvmeter.build.patch_queue import PatchQueue
from kvmeter.build.requirements import require
from kvmeter.build.sources import Source
from kvmeter.build.steps import Step
from kvmeter.cleanup import scratch_directory
from kvmeter.progress import log

_MAKEFILE = "arch/x86/kvm/Makefile"
_OUR_TREE = b"$(abspath $(KBUILD_EXTMOD)/../../..)"
_MORE_FLAGS = b"""
# A warning names its file as it does in the stock modules.
ccflags-y += -fmacro-prefix-map=$(srctree)/=
# Tracing includes ../../arch/x86/kvm/trace.h, which takes a directory two deep in our tree.
CFLAGS_x86.o += -idirafter $(srctree)/virt/kvm
"""

# These only run depmod. Loading and unloading are the administrator's, since they stop VMs.
_POSTINST = """\
#!/bin/sh
set -e
[ "$1" = configure ] || exit 0
depmod -b "${{DPKG_ROOT:-/}}" {release}
echo "The KVM that is loaded stays. Linux {release} takes the patched one when it next loads KVM."
"""
_POSTRM = """\
#!/bin/sh
set -e
[ "$1" = remove ] && [ -d "$DPKG_ROOT/lib/modules/{release}/kernel" ] || exit 0
depmod -b "${{DPKG_ROOT:-/}}" {release}
echo "The KVM that is loaded stays. Linux {release} takes its own when it next loads KVM."
"""

# Unsigned modules would leave such a host without KVM at its next boot.
_UNSIGNED_PREINST = """\
#!/bin/sh
[ "$1" != abort-upgrade ] && [ -z "$DPKG_ROOT" ] || exit 0
if grep -qs Y /sys/module/module/parameters/sig_enforce ||
    grep -qsF -e '[integrity]' -e '[confidentiality]' /sys/kernel/security/lockdown; then
    echo "This host loads only signed modules: build the package with --sign-key." >&2
    exit 1
fi
"""


@dataclass(frozen=True)
class ModulesPackage:
    path: Path
    control: ControlFile
    changed_symbols: list[str]


def kernel_of(headers: Headers, source: Source) -> Kernel:
    """What external modules are built against. It has no image."""
    require("gcc", "make", "git")
    if "CONFIG_DEBUG_INFO_BTF_MODULES" in headers.config:
        require("pahole")
    return HeadersOnly(source, headers.directory, content_key(headers.key, source.key))


def patched_for_headers(headers: Headers, source: Source) -> dict[str, bytes]:
    """The patched files, with a Makefile that does not look for KVM's source among the headers."""
    queue = PatchQueue(data_directory("kvm-patches"), series_of(headers.release))
    patched = queue.patched_files(source.tree)
    makefile = patched[_MAKEFILE] + _MORE_FLAGS
    return patched | {_MAKEFILE: makefile.replace(b"$(srctree)", _OUR_TREE)}


def _depends(headers: Headers) -> str:
    if headers.image is None:
        log.warning("No package owns the kernel %s, so ours cannot depend on it", headers.release)
        return "kmod"
    # Debian's signed and unsigned images are the same build.
    signed = f"linux-image-{headers.release}"
    twins = [signed, f"{signed}-unsigned"]
    names = twins if headers.image.name in twins else [headers.image.name]
    return "kmod, " + " | ".join(f"{name} (= {headers.image.version})" for name in names)


def modules_control(headers: Headers, source: Source, signed: bool = False) -> ControlFile:
    release = headers.release
    scripts = {"postinst": _POSTINST, "postrm": _POSTRM}
    if not signed:
        scripts["preinst"] = _UNSIGNED_PREINST
    return ControlFile(
        f"kvmeter-modules-{release}",
        source.release,
        "kernel",
        _depends(headers),
        f"KVM modules that count exits, for Linux {release}",
        "kvm, kvm-intel and kvm-amd with kvmeter's patches, under GPL-2.0. They take precedence "
        "over the kernel's own, which stay in place. Installing or removing this package loads "
        "and unloads nothing.",
        {name: text.format(release=release) for name, text in scripts.items()},
    )


def build_modules_package(
    headers: Headers, source: Source, patched: Files, signer: Signer | None = None
) -> ModulesPackage:
    require("dpkg-deb")
    control = modules_control(headers, source, signed=signer is not None)
    built = modules_from(kernel_of(headers, source), patched)

    def build(out: Path) -> None:
        step = Step(f"Packing {control.package}", out)
        changed = changed_exports(built / "kvm.ko", headers)
        (out / "changed-symbols").write_text("\n".join(changed))
        place, files = f"lib/modules/{headers.release}/updates/kvmeter", {}
        with scratch_directory() as scratch:
            for name in MODULES:
                step.run("strip", "--strip-debug", "-o", scratch / name, built / name)
                if signer:
                    signer.sign(scratch / name, headers, step)
                files[f"{place}/{name}"] = (scratch / name).read_bytes()
        pack(step, control, files, {})

    key = content_key(built.name, control.key, signer.key if signer else "")
    out = product("modules-deb", key, build)
    changed = (out / "changed-symbols").read_text().split()
    warn_of_other_modules(changed, headers)
    return ModulesPackage(out / control.file_name, control, changed)
