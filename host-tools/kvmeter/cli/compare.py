# SPDX-License-Identifier: GPL-2.0-or-later
import math
from pathlib import Path

import click
from click.core import ParameterSource

from kvmeter.bench.gate import bisection_gate, gate
from kvmeter.cli.options import PATH, format_option
from kvmeter.counters.sources.recording import is_recording
from kvmeter.experiments import commands
from kvmeter.experiments.analyse.comparison import DEFAULT_THRESHOLD
from kvmeter.monitor.comparison import compare_recordings


def _percentage(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e6:
        raise click.BadParameter(f"{text!r} is not a percentage of 0 or more, such as 5 or 0.5%")
    return value / 100


@click.command("compare")
@click.argument("baseline", type=PATH)
@click.argument("candidate", type=PATH)
@click.option(
    "--threshold",
    type=_percentage,
    default=f"{DEFAULT_THRESHOLD:.0%}",
    show_default=True,
    metavar="PERCENT",
    help="How much a figure may grow before that is a regression.",
)
@click.option("--allow-missing", is_flag=True, help="Pass even if some figures cannot be compared.")
@click.option(
    "--bisect",
    is_flag=True,
    help="For git bisect run: the status is 125 if the candidate cannot be judged, as when its "
    "tree did not build or boot.",
)
@format_option
def command(
    baseline: Path,
    candidate: Path,
    threshold: float,
    allow_missing: bool,
    bisect: bool,
    output: str,
) -> int:
    """Check whether a run's counts and costs have grown since an earlier run.

    BASELINE and CANDIDATE are directories that kvmeter run wrote, or files with the JSON of kvmeter
    bench. The exit status is 1 if there is a regression, and 2 if the runs cannot be compared or
    one of them is incomplete.

    They may also be two files from kvmeter stat --record. It then shows how each rate has changed,
    and gives no verdict.
    """
    if bisect:
        return bisection_gate(baseline, candidate, threshold, allow_missing, output)
    if is_recording(baseline) or is_recording(candidate):
        if (
            click.get_current_context().get_parameter_source("threshold")
            is ParameterSource.COMMANDLINE
        ):
            raise click.UsageError("--threshold is for runs: recordings get no verdict")
        compare_recordings(baseline, candidate, allow_missing, output)
        return 0
    if baseline.is_file() or candidate.is_file():
        return gate(baseline, candidate, threshold, allow_missing, output)
    return commands.gate(baseline, candidate, threshold, allow_missing, output)
