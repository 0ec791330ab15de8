# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's own build of Linux, unpacked in the cache for a lab to boot."""

from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.cache import content_key, empty_directory, product, write_changed
from kvmeter.build.distribution.archive import debian_archive
from kvmeter.build.distribution.headers import find_headers
from kvmeter.build.distribution.modules_package import kernel_of, patched_for_headers
from kvmeter.build.distribution.source import matching_source
from kvmeter.build.kernel_modules import ModuleDirectory, read_module
from kvmeter.build.kvm_modules import modules_from
from kvmeter.build.programs import build_module
from kvmeter.build.sources import Source
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError


@dataclass(frozen=True)
class DebianKernel:
    release: str
    version: str
    # What the kernel's package holds.
    root: Path

    @property
    def image(self) -> Path:
        return self.root / f"boot/vmlinuz-{self.release}"

    def modules(self, *names: str) -> dict[str, Path]:
        """These and all that they need, uncompressed, by their places below the release's own."""

        def unpack(out: Path) -> None:
            top = next(self.root.glob(f"**/modules/{self.release}"))
            found = ModuleDirectory(top).with_dependencies(f"{name}.ko" for name in names)
            files = {
                str(path.relative_to(top).with_name(name)): read_module(path)
                for name, path in found.items()
            }
            write_changed(out, files | {"order": "\n".join(files).encode()})

        out = product("debian-modules", content_key(self.release, self.version, *names), unpack)
        return {place: out / place for place in (out / "order").read_text().split()}

    def own_module(self, sources: Path) -> Path:
        """One of ours, built against this kernel's headers."""
        headers = find_headers(self.release)
        return build_module(kernel_of(headers, Source(headers.common, self.release, "")), sources)

    def patched_kvm(self) -> Path:
        """A directory with the modules that --modules-for would put in its package."""
        headers = find_headers(self.release)
        source = matching_source(headers, None)
        return modules_from(kernel_of(headers, source), patched_for_headers(headers, source))


def debian_kernel(series: str) -> DebianKernel:
    def fetch(out: Path) -> None:
        step = Step(f"Fetching Debian's Linux {series}", out)
        remedy = "choose a series that your release of Debian has"
        with debian_archive("linux-image", step, remedy) as archive:
            # Only the current kernel has its source and headers in the archive.
            version = archive.find(f"linux-source-{series}")["Version"]
            pattern = rf"^linux-image-{series}\.[0-9]+(-[0-9]+|\+[^-]*)-amd64-unsigned$"
            if not (found := [i for i in archive.search(pattern) if i["Version"] == version]):
                raise KvmeterError(f"Debian's archive has no image of Linux {version}: {remedy}")
            archive.unpack(found[0], empty_directory(out / "root"))
        release = found[0]["Package"].removeprefix("linux-image-").removesuffix("-unsigned")
        (out / "identity").write_text(f"{release} {version}")

    out = product("debian-image", content_key(series), fetch)
    release, version = (out / "identity").read_text().split()
    return DebianKernel(release, version, out / "root")
