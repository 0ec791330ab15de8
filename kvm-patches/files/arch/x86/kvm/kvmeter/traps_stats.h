/* SPDX-License-Identifier: GPL-2.0 */
/* The rows of kvm_vcpu_stats_desc[] for the traps. */
KVMETER_COUNTER("induced_exits_cr3_write", traps.induced_exits[0]),
KVMETER_COUNTER("induced_exits_invpcid", traps.induced_exits[1]),
KVMETER_COUNTER("induced_exits_invlpg", traps.induced_exits[2]),
KVMETER_DESC("trapping", traps.trapping, INSTANT, BOOLEAN, 0, 1),
KVMETER_DESC("trap_budget", traps.budget, INSTANT, NONE, 0, 1),
KVMETER_NSEC("trapped_ns", traps.trapped_ns),
