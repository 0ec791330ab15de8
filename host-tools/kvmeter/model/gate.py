# SPDX-License-Identifier: GPL-2.0-or-later
"""What kvmeter compare can find of a figure."""

from enum import StrEnum


class Outcome(StrEnum):
    """The one that matters most comes first."""

    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"
    IMPROVEMENT = "improvement"
    # It means within the threshold. JSON has always called it this.
    UNCHANGED = "unchanged"
