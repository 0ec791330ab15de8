# SPDX-License-Identifier: GPL-2.0-or-later
"""Check that a system describes itself as it was asked to be."""

import re

from kvmeter.experiments.define.factors import OBSERVED_NAME, Setup

Observed = dict[str, str]
# These hold lists of words, so "flags.pti" is 1 if the flags have pti, and else 0.
_LISTS = ("flags", "cpuid")
_MAX_LINES = 200


def parse_observed(output: str) -> Observed:
    """Read what describe-system has printed."""
    pairs = re.findall(rf"^kvmeter-observed: ({OBSERVED_NAME})=(.{{0,4096}})$", output, re.M)
    return dict(pairs[:_MAX_LINES])


def _value(observed: Observed, name: str) -> str | None:
    place, _, word = name.partition(".")
    if place in _LISTS and place in observed:
        return str(int(word in observed[place].split()))
    return observed.get(name)


def _describe(name: str, wanted: str, actual: str | None) -> str:
    place, _, word = name.partition(".")
    if actual is None:
        if place == "kvmeter":
            return f"its kernel has no {name}, which comes with guest-tests/kernel-patches"
        return f"it did not report {name}"
    if place == "cpuid":
        return f"its CPU {'offers' if actual == '1' else 'does not offer'} {word}"
    if place == "flags":
        return f"its kernel runs {'with' if actual == '1' else 'without'} {word}"
    return f"its kernel has {name}={actual}, not {wanted}"


def mismatch(setup: Setup, observed: Observed) -> str | None:
    for name, wanted in dict(setup.expected).items():
        if (actual := _value(observed, name)) != wanted:
            return _describe(name, wanted, actual)
    for name, text in dict(setup.expected_texts).items():
        if name not in observed:
            return _describe(name, text, None)
        if text not in observed[name]:
            return f"it reports {name} as {observed[name][:200]!r}, which lacks {text!r}"
    return None
