/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _ASM_X86_KVMETER_PAGING_H
#define _ASM_X86_KVMETER_PAGING_H

#include <linux/types.h>

#include <uapi/asm/kvmeter.h>

#define KVMETER_NR_EVENTS	3
#define KVMETER_ALL_EVENTS	((1 << KVMETER_NR_EVENTS) - 1)

/* Whether some counters are counting, and how often that has changed. */
struct kvmeter_observed {
	u64 now;
	u64 changes;
};

struct kvmeter_paging_stat {
	u64 cr3_writes;
	u64 cr3_writes_flush;
	u64 cr3_writes_noflush;
	u64 cr3_bit12_flips;
	u64 invpcid[4];
	u64 invlpg_insns;
	/* Indexed by the bit number of the KVMETER_EVENT. */
	struct kvmeter_observed observed[KVMETER_NR_EVENTS];
};

#endif /* _ASM_X86_KVMETER_PAGING_H */
