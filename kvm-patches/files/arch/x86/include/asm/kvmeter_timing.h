/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _ASM_X86_KVMETER_TIMING_H
#define _ASM_X86_KVMETER_TIMING_H

#include <asm/kvmeter_exits.h>
#include <asm/kvmeter_paging.h>

#define KVMETER_CLASS(name)	KVMETER_CLASS_##name

enum kvmeter_class {
	KVMETER_CLASS(idle),
	KVMETER_CLASS(insn),
	KVMETER_CLASS(interrupt),
	KVMETER_CLASS(io),
	KVMETER_CLASS(memory),
	KVMETER_CLASS(msr),
	KVMETER_CLASS(nested),
	KVMETER_CLASS(other),
	KVMETER_CLASS(paging),
	KVMETER_NR_CLASSES
};

#define KVMETER_HIST_BUCKETS	32

/* Where a vCPU is when it neither runs the guest nor handles an exit. */
enum kvmeter_away {
	KVMETER_HALTED,
	KVMETER_USERSPACE,
	KVMETER_PREEMPTED,
	KVMETER_BLOCKED,
	KVMETER_NR_AWAY_TOTALS,
	/* In userspace since timing was set, which is charged to nothing. */
	KVMETER_STARTING = KVMETER_NR_AWAY_TOTALS,
	KVMETER_NOT_AWAY,
};

struct kvmeter_timing_stat {
	u64 exit_ns[KVMETER_NR_REASONS];
	u64 hist[KVMETER_NR_CLASSES][KVMETER_HIST_BUCKETS];
	u64 away_ns[KVMETER_NR_AWAY_TOTALS];
	struct kvmeter_observed observed;
};

/* Only the task that has the vCPU loaded touches this. */
struct kvmeter_timing_state {
	/*
	 * The TSC at the exit, moved on by however long the vCPU was away since.
	 * While it is away: minus the cycles spent on the exit so far.
	 */
	u64 start_tsc;
	/* Nanoseconds per cycle, times 2^32.  0 while timing is off. */
	u64 ns_per_cycle;
	/* The exit that is being timed, if any. */
	u32 reason;
	enum kvmeter_away away;
	u64 away_since_ns;
};

#endif /* _ASM_X86_KVMETER_TIMING_H */
