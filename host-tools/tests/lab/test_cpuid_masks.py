# SPDX-License-Identifier: GPL-2.0-or-later
"""CPUID masks, as the guest sees them."""

import re

import pytest
from kvmeter.counters.counting import count
from kvmeter.counters.sources.qmp import QmpSource
from kvmeter.errors import KvmeterError
from kvmeter.selfcheck.masks import FAULTS, last_report
from kvmeter.vm import control, names
from kvmeter.vm.guest import start_guest
from kvmeter.vm.qmp import RefusedError
from support import PATIENCE, guest_spec, hmp, in_labs, load_kvm, plug_vcpu, slow, wait_for

# Bochs's Broadwell has no protection keys.
ENFORCED = {"intel": [name for name in FAULTS if name != "pku"], "amd": list(FAULTS)}
WORKS = ("1", "ok")


def boot_with(guest, mask):
    control.set_mask(guest.qmp, mask)
    control.reset(guest.qmp)
    wait_for(guest, "SUMMARY")
    return last_report(guest.console.text)


def without(report, mask):
    return {key: ("0", FAULTS[key[1]]) if key[1] in mask else seen for key, seen in report.items()}


def mask_state(guest):
    mask = control.query(guest.qmp)["cpuid-mask"]
    return mask["effective"], mask.get("pending")


@in_labs(slow("intel"), "amd")
def test_each_feature_goes_and_comes_back_as_on_a_fresh_launch(lab):
    enforced = ENFORCED[lab.info.kind]
    with start_guest(lab, guest_spec("features", "stay"), one_boot=False) as guest:
        wait_for(guest, "SUMMARY")
        unmasked = last_report(guest.console.text)
        assert {unmasked[0, name] for name in enforced} == {WORKS}
        toggled = {name: boot_with(guest, [name]) for name in enforced}
        assert boot_with(guest, []) == unmasked
    for name, report in toggled.items():
        assert report == without(unmasked, [name])
        fresh = count(lab, guest_spec("features", cpu=f"host,-{name}"), seconds=PATIENCE)
        assert (fresh.exit_code, last_report(fresh.console)) == (0, report)


@in_labs(slow("intel-smp"), "amd")
def test_a_mask_waits_for_the_reset_and_reaches_a_hot_plugged_vcpu(lab):
    mask = ["pcid", "invpcid"]
    with start_guest(lab, guest_spec("features", "stay", max_cpus=2), one_boot=False) as guest:
        wait_for(guest, "SUMMARY")
        source = QmpSource(guest.qmp)
        before = source.snapshot()
        control.set_mask(guest.qmp, mask)
        assert mask_state(guest) == ([], mask)
        assert source.snapshot().epoch == before.epoch

        boot_with(guest, mask)
        assert mask_state(guest) == (mask, None)
        with pytest.raises(KvmeterError, match="another CPUID mask"):
            source.snapshot().since(before)

        plug_vcpu(guest)
        masked, lifted = boot_with(guest, mask), boot_with(guest, [])
    assert {lifted[cpu, name] for cpu in (0, 1) for name in mask} == {WORKS}
    assert masked == without(lifted, mask)


@in_labs(slow("intel"), "amd")
def test_linux_through_the_four_combinations(lab):
    calls, unmaps = 1000, 200
    work = f"workload getppid {calls}; workload unmap {unmaps}"
    append = f"quiet pti=on -- kvmeter-region work sh -c '{work}'; echo finished; sleep 99999"
    spec = guest_spec("linux", append, traps=("cr3", "invpcid"), regions=True)
    with start_guest(lab, spec, one_boot=False, paused=True) as guest:
        for boot, mask in enumerate([["pcid"], [], ["invpcid"], ["pcid", "invpcid"]]):
            control.set_mask(guest.qmp, mask)
            control.reset(guest.qmp) if boot else guest.qmp.execute("cont")
            wait_for(guest, "finished\n")
            pcid, invpcid = "pcid" not in mask, "invpcid" not in mask
            flags = re.findall(r"kvmeter-guest: (.*)", guest.console.text)[boot]
            # Linux has no use for INVPCID's PCIDs without PCID, but keeps the flag.
            assert flags == f"pti=1 pcid={pcid:d} invpcid={invpcid:d}"

            source = QmpSource(guest.qmp)
            region = source.regions().complete[boot].marked
            invpcids = sum(map(region.counter, ["invpcid_address", "invpcid_all_global"]))
            assert region.counter("cr3_writes") >= 2 * calls
            noflush = region.counter("cr3_writes_noflush")
            assert noflush >= 2 * calls if pcid else noflush == 0
            assert invpcids >= unmaps if pcid and invpcid else invpcids == 0


@in_labs("amd")
@pytest.mark.parametrize("variant", ["patched", "stock"])
def test_masks_before_the_first_instruction(lab, variant):
    load_kvm(lab, variant=variant)
    spec = guest_spec("features", "stay", smp=2, mask=("smep",))
    with start_guest(lab, spec, one_boot=False, paused=True) as guest:
        assert mask_state(guest) == (["smep"], None)
        assert hmp(guest, "x_kvmeter_set_cpuid_mask PCID,invpcid") == "CPUID mask: pcid invpcid"
        guest.qmp.execute("cont")
        wait_for(guest, "SUMMARY")
        report = last_report(guest.console.text)
        for cpu in (0, 1):
            seen = [report[cpu, name] for name in ("smep", "pcid", "invpcid")]
            assert seen == [WORKS, ("0", "#GP"), ("0", "#UD")]
        if variant == "stock":
            with pytest.raises(RefusedError, match="needs the kvmeter patches in KVM"):
                control.set_mask(guest.qmp, [])
        assert boot_with(guest, ["pcid", "invpcid"]) == report


@in_labs("intel")
def test_features_that_are_only_hidden(lab):
    run = count(lab, guest_spec("features", mask=("erms",)), seconds=PATIENCE)
    unmasked = last_report(count(lab, guest_spec("features"), seconds=PATIENCE).console)
    assert unmasked[0, "erms"] == ("1", "untried")
    assert last_report(run.console) == unmasked | {(0, "erms"): ("0", "untried")}


@in_labs("amd")
def test_a_refusal_gives_its_reason_and_changes_nothing(lab):
    with start_guest(lab, guest_spec("features", "stay", cpu="host,-smap")) as guest:
        wait_for(guest, "SUMMARY")
        control.set_mask(guest.qmp, ["SMEP", "Enhanced REP MOVSB"])
        state = control.query(guest.qmp)["cpuid-mask"]
        # TCG has FSRM, which must go with ERMS.
        assert state["pending"] == ["smep", "erms", "fsrm"]
        assert state["warnings"] == ["masking smep takes a protection away from the guest"]
        assert tuple(feature["name"] for feature in state["features"]) == names.FEATURES
        assert {f["name"] for f in state["features"] if f["enforced"]} == set(FAULTS)

        reasons = dict.fromkeys(names.NEEDED_TO_BOOT, "a 64-bit guest needs it to boot")
        reasons |= {"pge": "would do nothing", "smap": "CPU model lacks it", "pcd": "choose from"}
        for name, reason in reasons.items():
            with pytest.raises(RefusedError, match=reason):
                control.set_mask(guest.qmp, ["pcid", name])
        assert control.query(guest.qmp)["cpuid-mask"] == state


@in_labs("amd")
def test_a_mask_blocks_migration_and_snapshots_until_it_is_lifted(lab):
    with start_guest(lab, guest_spec("features", "stay"), one_boot=False) as guest:
        wait_for(guest, "SUMMARY")
        control.set_mask(guest.qmp, ["pcid"])
        for command in ("migrate file:saved", "savevm first", "loadvm first"):
            assert "kvmeter-cpuid-mask" in hmp(guest, command)
        control.set_mask(guest.qmp, [])
        assert "blocked-reasons" not in guest.qmp.execute("query-migrate")


@in_labs("amd")
def test_a_mask_that_does_not_stop_linux_names_the_switch_that_does(lab):
    # No lab has these features, so QEMU must claim them.
    spec = guest_spec("features", cpu="host,+md-clear,+spec-ctrl,+ibrs,x-force-features=on")
    with start_guest(lab, spec, paused=True) as guest:
        switches = {"md-clear": "mds=off", "spec-ctrl": "spectre_v2=off", "ibrs": "spectre_v2=off"}
        for feature, switch in switches.items():
            control.set_mask(guest.qmp, [feature])
            assert (
                f"boot it with {switch}" in control.query(guest.qmp)["cpuid-mask"]["warnings"][-1]
            )
