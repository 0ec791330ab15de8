/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _ASM_X86_KVMETER_TIMING_H
#define _ASM_X86_KVMETER_TIMING_H

#include <asm/kvmeter_exits.h>
#include <asm/kvmeter_paging.h>

#define KVMETER_HIST_BUCKETS	32

/*
 * With this many bits of fraction, cycles * ns_per_cycle overflows exactly when
 * the time is beyond the histogram's last bucket.
 */
#define KVMETER_NS_SHIFT	(64 - (KVMETER_HIST_BUCKETS - 1))

/* Where a vCPU is when it neither runs the guest nor handles an exit. */
enum kvmeter_away {
	KVMETER_HALTED,
	KVMETER_USERSPACE,
	KVMETER_PREEMPTED,
	KVMETER_BLOCKED,
	/* KVM holds the vCPU until the host has paged its memory in. */
	KVMETER_PAGE_WAIT,
	/* The end of any sleep, from the wake-up until the vCPU has a CPU. */
	KVMETER_WAKEUP_WAIT,
	KVMETER_NR_AWAY_TOTALS,
	/* In userspace since timing was set, which is charged to nothing. */
	KVMETER_STARTING = KVMETER_NR_AWAY_TOTALS,
	KVMETER_NOT_AWAY,
};

struct kvmeter_timing_stat {
	u64 exit_ns[KVMETER_NR_REASONS];
	u64 hist[KVMETER_NR_CLASSES * KVMETER_HIST_BUCKETS];
	u64 away_ns[KVMETER_NR_AWAY_TOTALS];
	struct kvmeter_observed observed;
};

/* But for @kicked_ns, only the task that has the vCPU loaded touches this. */
struct kvmeter_timing_state {
	/*
	 * The TSC at the exit, moved on by however long the vCPU was away since.
	 * While it is away: minus the cycles spent on the exit so far.
	 */
	union {
		u64 start_tsc;
		struct {
			u32 start_tsc_low;
			u32 start_tsc_high;
		};
	};
	/* Nanoseconds per cycle, shifted by KVMETER_NS_SHIFT.  0 while timing is off. */
	u64 ns_per_cycle;
	/* The exit that is being timed, if any. */
	u32 reason;
	enum kvmeter_away away;
	u64 away_since_ns;
	/* The task's sched_info.run_delay when it went away. */
	u64 run_delay;
	/* When it was last kicked since then, or 0.  Other tasks write this. */
	u64 kicked_ns;
};

#endif /* _ASM_X86_KVMETER_TIMING_H */
