# SPDX-License-Identifier: GPL-2.0-or-later
"""The configuration of the labs' kernel: our fragments, and then the user's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvmeter.build.sources import LINUX, Source
from kvmeter.errors import BrokenKernelError, KvmeterError, LocatedError
from kvmeter.progress import log
from kvmeter.text import decode, read_regular

_OPTION = re.compile(r"-?(CONFIG_|# CONFIG_\w+ is not set)")
_SETTING = re.compile(r'(CONFIG_\w+)=([ymn]|-?\d+|0[xX][0-9a-fA-F]+|"(?:[^"\\]|\\.)*")', re.ASCII)
_UNSET = re.compile(r"# (CONFIG_\w+) is not set", re.ASCII)
# A lab loads KVM with the parameters that a job asks for.
_KVM_AS_MODULES = ("CONFIG_KVM=m", "CONFIG_KVM_INTEL=m", "CONFIG_KVM_AMD=m")


def _name(option: str) -> str:
    return option.removeprefix("# ").removesuffix(" is not set").partition("=")[0]


@dataclass(frozen=True)
class Fragment:
    """The user's own options, as lines of a .config."""

    path: Path
    options: tuple[str, ...]


def read_fragment(path: Path) -> Fragment:
    options = {}
    for number, line in enumerate(map(str.strip, decode(path, read_regular(path)).splitlines()), 1):
        if setting := _SETTING.fullmatch(line):
            line = f"# {setting[1]} is not set" if setting[2] == "n" else line
        elif not _UNSET.fullmatch(line):
            if line and not line.startswith("#"):
                raise LocatedError(path, number, "expected a line such as CONFIG_PREEMPT=y")
            continue
        if f"{_name(line)}=m" in _KVM_AS_MODULES and line not in _KVM_AS_MODULES:
            raise LocatedError(path, number, f"a lab loads KVM itself, so {_name(line)} must be m")
        options[_name(line)] = line
    if not options:
        raise LocatedError(path, None, "it sets no option")
    return Fragment(path, tuple(options.values()))


def config_options(
    fragments: tuple[str, ...], series: str, own: Fragment | None = None
) -> list[str]:
    """The lines of each NAME.config, as NAME-SERIES.config and then the user's own amend them."""
    lines = []
    suffix = series if series in LINUX.packages else "other"
    for name in fragments:
        lines += Path(__file__).with_name(f"{name}.config").read_text().splitlines()
        if (amendment := Path(__file__).with_name(f"{name}-{suffix}.config")).exists():
            lines += amendment.read_text().splitlines()
    options = list(filter(_OPTION.match, lines))
    theirs = own.options if own else ()
    overridden = set(map(_name, theirs))
    ours = (line for line in options if line[0] != "-" and f"-{line}" not in options)
    return [*(line for line in ours if _name(line) not in overridden), *theirs]


def _defined(tree: Path) -> set[str]:
    texts = (path.read_text(errors="replace") for path in tree.rglob("Kconfig*") if path.is_file())
    pattern = re.compile(r"^\s*(?:menu)?config\s+(\w+)", re.M)
    return {f"CONFIG_{name}" for text in texts for name in pattern.findall(text)}


def _listed(options: Iterable[str]) -> str:
    return ", ".join(sorted(options))


def check_config(source: Source, options: list[str], own: Fragment | None, config: str) -> None:
    """Kconfig silently drops an option that it does not know, or whose dependencies are off."""
    lost = set(options) - set(config.splitlines())
    refused = f"Linux {source.release} did not take"
    if lost and not source.own and not own:
        raise KvmeterError(f"{refused} {_listed(lost)}")
    if not lost:
        return
    defined = _defined(source.tree)
    unknown = {option for option in lost if _name(option) not in defined}
    # An option that is hidden is as good as switched off.
    hidden = {option for option in lost if option[0] == "#" and f"\n{_name(option)}=" not in config}
    unmet = lost - unknown - hidden
    if own and (theirs := unknown.intersection(own.options)):
        names = _listed(map(_name, theirs))
        raise LocatedError(own.path, None, f"Linux {source.release} has no option {names}")
    if own and (theirs := unmet.intersection(own.options)):
        cause = f"{refused} {_listed(theirs)}: see what it depends on, or what selects it"
        raise LocatedError(own.path, None, cause)
    if needed := lost.intersection(_KVM_AS_MODULES):
        raise BrokenKernelError(f"{refused} {_listed(needed)}, which a lab needs")
    if unmet:
        log.warning("%s %s; going on without", refused, _listed(unmet))
