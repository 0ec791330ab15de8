# SPDX-License-Identifier: GPL-2.0-or-later
"""Exact versions of Debian's binary packages, unpacked in the cache and never installed."""

import email
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build import debian
from kvmeter.build.cache import empty_directory
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError


@dataclass(frozen=True)
class Listing:
    """What the archive says of one version of a package."""

    name: str
    version: str
    depends: tuple[str, ...]
    file_name: str
    sha256: bytes


@dataclass(frozen=True)
class Archive:
    step: Step
    apt_options: list[str]
    # What the user can do if the archive lacks a package.
    remedy: str

    def listings(self, name: str) -> list[Listing]:
        """Newest first."""
        try:
            text = self.step.run("apt-cache", *self.apt_options, "show", name)
        except KvmeterError:
            return []
        records = map(email.message_from_string, text.split("\n\n"))
        return [
            Listing(
                name,
                record["Version"],
                tuple(need.split()[0] for need in record.get("Depends", "").split(",") if need),
                Path(record["Filename"]).name,
                bytes.fromhex(record["SHA256"]),
            )
            for record in records
            # apt takes an unknown name for a pattern, and also shows what is only installed.
            if record["Package"] == name and "Filename" in record
        ]

    def find(self, name: str, version: str | None = None) -> Listing:
        for listing in self.listings(name):
            if version in (None, listing.version):
                return listing
        wanted = f"{name} {version}" if version else name
        raise KvmeterError(f"Debian's archive has no {wanted}: {self.remedy}")

    def unpack(self, listing: Listing, root: Path) -> None:
        download = empty_directory(self.step.directory / "download")
        wanted = f"{listing.name}={listing.version}"
        try:
            self.step.run("apt-get", *self.apt_options, "download", wanted, cwd=download)
        except KvmeterError as error:
            raise KvmeterError(
                f"Debian's archive did not serve {listing.name} {listing.version}: {self.remedy}",
                error.evidence,
            ) from error
        self.step.run("dpkg-deb", "--extract", next(download.glob("*.deb")), root)
        shutil.rmtree(download)


@contextmanager
def debian_archive(first_package: str, step: Step, remedy: str) -> Iterator[Archive]:
    """The suites that this machine's apt uses, with lists that are fetched for the occasion."""
    options = debian.private_apt(debian.Package(first_package), step, remedy)
    try:
        yield Archive(step, options, remedy)
    finally:
        shutil.rmtree(step.directory / "apt")
