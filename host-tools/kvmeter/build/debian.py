# SPDX-License-Identifier: GPL-2.0-or-later
"""Download Debian's packages with a private apt state, which leaves the system's alone."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.cache import empty_directory
from kvmeter.build.steps import Step
from kvmeter.errors import KvmeterError

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


@dataclass(frozen=True)
class Package:
    name: str
    # The suite of a source package. None means a binary package from the machine's own suites.
    source_suite: str | None = None


def _mirrors() -> list[tuple[str, str, str]]:
    """The address, suite and label of each Debian archive that this machine's apt uses."""
    if not shutil.which("apt-get") or not _KEYRING.exists():
        return []
    fields = "$(ORIGIN)|$(REPO_URI)|$(CODENAME)|$(LABEL)"
    listing = subprocess.run(
        ["apt-get", "indextargets", "--format", fields], capture_output=True, text=True
    ).stdout
    rows = sorted({tuple(line.split("|")) for line in listing.splitlines()})
    if debian := [(row[1], row[2], row[3]) for row in rows if row[0] == "Debian"]:
        return debian
    # Without package lists, as in a fresh container, apt knows only addresses and suites.
    listing = subprocess.run(
        ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)|$(RELEASE)"],
        capture_output=True,
        text=True,
    ).stdout
    pairs = sorted({tuple(line.split("|")) for line in listing.splitlines()})
    return [
        (uri, suite, "Debian-Security" if "security" in uri else "Debian")
        for uri, suite in pairs
        if re.search(r"/debian(-security)?/?$", uri)
    ]


def _sources_list(package: Package) -> str:
    signed = f"[signed-by={_KEYRING}]"
    if package.source_suite is None:
        return "".join(f"deb {signed} {uri} {suite} main\n" for uri, suite, _ in _mirrors())
    uris = [uri for uri, _, label in _mirrors() if label == "Debian"]
    return f"deb-src {signed} {uris[0]} {package.source_suite} main\n" if uris else ""


def private_apt(package: Package, step: Step, remedy: str) -> list[str]:
    """Fetch the lists that `package` is in to the step's apt/. Returns the options to use them."""
    sources = _sources_list(package)
    if not sources:
        raise KvmeterError(
            f"{package.name} comes from Debian's archive, which this machine's apt does not use: "
            f"{remedy}"
        )
    state = empty_directory(step.directory / "apt")
    for name in ("parts", "lists/partial", "cache"):
        (state / name).mkdir(parents=True)
    (state / "sources.list").write_text(sources)
    private = [
        f"-oDir::Etc::SourceList={state}/sources.list",
        f"-oDir::Etc::SourceParts={state}/parts",
        f"-oDir::State::Lists={state}/lists",
        f"-oDir::Cache={state}/cache",
    ]
    step.run("apt-get", *private, "update")
    return private


def download(package: Package, series: str, step: Step, option: str) -> Path:
    """Fetch the newest release of `series` that the archive serves, into a new directory."""
    private = private_apt(package, step, f"give your own {series} tree or tarball with {option}")
    listing = step.run("apt-cache", *private, "madison", package.name)
    versions = set(re.findall(rf"\| +((?:\d+:)?{re.escape(series)}\.\S+) +\|", listing))
    fetch = ["download"] if package.source_suite is None else ["source", "--download-only"]
    evidence = listing
    # The archive lists some versions that it no longer serves.
    for version in sorted(versions, key=_version_order, reverse=True):
        target = empty_directory(step.directory / "download")
        try:
            step.run("apt-get", *private, *fetch, f"{package.name}={version}", cwd=target)
        except KvmeterError as error:
            evidence = error.evidence
        else:
            shutil.rmtree(step.directory / "apt")
            return target
    raise KvmeterError(
        f"Debian's archive serves no {package.name} {series}: give a tree or tarball with {option}",
        evidence,
    )


def _version_order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
