# SPDX-License-Identifier: GPL-2.0-or-later
"""Find the CPU features that a guest was to have and has not.

QEMU only warns of them, and a test may then pass without having tested anything.
"""

from contextlib import suppress
from dataclasses import dataclass

from kvmeter.vm.qmp import Qmp, RefusedError


@dataclass(frozen=True)
class MissingFeatures:
    named: list[str]
    of_model: list[str]


def named_features(cpu: str) -> list[str]:
    """What a -cpu argument turns on. To QEMU, -name beats +name, and both beat name=value."""
    wanted = {}
    words = [word for word in cpu.replace("_", "-").split(",")[1:] if word]
    for word in sorted(words, key=lambda word: "+-".find(word[0])):
        name, _, value = word.lstrip("+-").partition("=")
        wanted[name] = word[0] != "-" and value in ("", "on", "yes", "true", "y")
    return [name for name, is_on in wanted.items() if is_on]


def missing_features(qmp: Qmp, cpu: str) -> MissingFeatures:
    path = qmp.execute("query-cpus-fast")[0]["qom-path"]
    named = []
    for name in named_features(cpu):
        with suppress(RefusedError):
            if qmp.execute("qom-get", {"path": path, "property": name}) is False:
                named.append(name)
    unavailable = qmp.execute("qom-get", {"path": path, "property": "unavailable-features"})
    return MissingFeatures(named, sorted(set(unavailable) - set(named)))
