# SPDX-License-Identifier: GPL-2.0-or-later
"""One run of doctor: gather the evidence, diagnose each VM, and print the result."""

from pathlib import Path

from kvmeter.attribution.wishes import CodeWishes
from kvmeter.counters.live import Selection
from kvmeter.counters.tracers import Wishes
from kvmeter.doctor.as_json import print_diagnoses_json
from kvmeter.doctor.as_text import print_diagnoses
from kvmeter.doctor.diagnosis import diagnose
from kvmeter.doctor.evidence.files import Files
from kvmeter.doctor.evidence.running import examine_all
from kvmeter.errors import KvmeterError
from kvmeter.output.files import replacing


def consult(
    files: Files,
    selection: Selection,
    seconds: float,
    wishes: Wishes,
    experiment: Path | None,
    output: str,
    code: CodeWishes | None = None,
) -> bool:
    """Returns whether anything was found. A VM that fails is an error after the others' output."""
    is_pasted = selection.everything and bool(files.about_vm or files.host_info)
    if selection.everything and not is_pasted and not selection.vms():
        cause = str(selection.nothing_found()).removesuffix(".")
        raise KvmeterError(f"{cause}; or give evidence with --guest-info, --exits or --config")
    if files.about_vm and not (is_pasted or selection.is_single):
        raise KvmeterError("--guest-info, --exits and --config are about one VM: name only it")
    if code and is_pasted:
        raise KvmeterError("--symbols and --guest-memory are for a running VM: name one")
    if experiment and experiment.exists():
        raise KvmeterError(f"{experiment} exists: give --experiment a new file")
    cases = files.cases()
    failures: dict[str, str] = {}
    if not is_pasted:
        if len(cases) > 1:
            raise KvmeterError("the files are about several VMs: give only this one's")
        running, failures = examine_all(selection, seconds, wishes, code)
        cases = [case.completed_by(cases[0]) for case in running]
    diagnoses = [diagnose(case) for case in cases]
    if experiment:
        texts = [d.flag_difference.experiment for d in diagnoses if d.flag_difference]
        if not texts or not texts[0]:
            raise KvmeterError("--experiment needs two --guest-info that differ in a QEMU flag")
        with replacing(experiment) as file:
            file.write(texts[0].encode())
    if diagnoses:
        (print_diagnoses_json if output == "json" else print_diagnoses)(diagnoses, failures)
    if failures:
        raise KvmeterError("; ".join(dict.fromkeys(failures.values())))
    return any(diagnosis.findings for diagnosis in diagnoses)
