/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _ASM_X86_KVMETER_TRAPS_H
#define _ASM_X86_KVMETER_TRAPS_H

#include <asm/kvmeter_paging.h>

struct kvmeter_trap_stat {
	/* Indexed by the bit number of the KVMETER_EVENT. */
	u64 induced_exits[KVMETER_NR_EVENTS];
	u64 trapping;
	u64 budget;
	u64 trapped_ns;
};

/* Protected by vcpu->mutex. */
struct kvmeter_trap_state {
	/* The events that L1 exits on only to be counted.  0 without TDP. */
	u32 events;
	u64 since_ns;
};

#endif /* _ASM_X86_KVMETER_TRAPS_H */
