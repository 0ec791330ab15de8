/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_KVMETER_TIMING_H
#define __KVM_X86_KVMETER_TIMING_H

#include <linux/jump_label_ratelimit.h>
#include <linux/kvm_host.h>
#include <linux/overflow.h>
#include <linux/timekeeping.h>

#include "kvmeter/paging.h"

#define KVMETER_FIRST_BUCKET(class) (KVMETER_CLASS(class) * KVMETER_HIST_BUCKETS)

#define KVMETER_HIST_DESC(class)						\
	KVMETER_DESC("exit_class_" #class "_hist",				\
		     timing.hist[KVMETER_FIRST_BUCKET(class)], LOG_HIST,	\
		     SECONDS, -9, KVMETER_HIST_BUCKETS)

extern struct static_key_false_deferred kvmeter_timing_key;
extern const unsigned long kvmeter_first_bucket[KVMETER_REASON_END];

static __always_inline bool kvmeter_is_timed(struct kvm_vcpu *vcpu)
{
	return static_branch_unlikely(&kvmeter_timing_key.key) &&
	       vcpu->kvmeter_timing.ns_per_cycle;
}

/* These two use the halves of the TSC as they come, which rdtsc() would join. */
static __always_inline void kvmeter_start_clock(struct kvmeter_timing_state *state)
{
	asm volatile("rdtsc" : "=a"(state->start_tsc_low), "=d"(state->start_tsc_high));
}

static __always_inline u64 kvmeter_read_clock(struct kvmeter_timing_state *state)
{
	unsigned long low, high;

	asm volatile("rdtsc" : "=a"(low), "=d"(high));
	return low - state->start_tsc + ((u64)high << 32);
}

/* Count an exit and start its clock.  IRQs are off. */
static __always_inline void kvmeter_open_exit(struct kvm_vcpu *vcpu,
					      unsigned long reason)
{
	kvmeter_count_exit(vcpu, reason);

	if (kvmeter_is_timed(vcpu)) {
		vcpu->kvmeter_timing.reason = reason;
		kvmeter_start_clock(&vcpu->kvmeter_timing);
	}
}

void kvmeter_close_long_exit(struct kvm_vcpu *vcpu);

/*
 * Charge the last exit with its time.  IRQs are off, and kvmeter_open_exit()
 * follows before they are on again.
 */
static __always_inline void kvmeter_close_exit(struct kvm_vcpu *vcpu)
{
	struct kvmeter_timing_state *state = &vcpu->kvmeter_timing;
	struct kvmeter_timing_stat *stat = &vcpu->stat.timing;
	unsigned long reason;
	u64 ns;

	if (!static_branch_unlikely(&kvmeter_timing_key.key))
		return;

	reason = state->reason;
	if (reason == KVMETER_NO_REASON)
		return;

	if (check_mul_overflow(kvmeter_read_clock(state), state->ns_per_cycle, &ns)) {
		kvmeter_close_long_exit(vcpu);
		return;
	}

	ns >>= KVMETER_NS_SHIFT;
	stat->exit_ns[KVMETER_SLOT(reason)] += ns;
	/* This is fls(ns), without the special case for 0. */
	++stat->hist[kvmeter_first_bucket[reason] + __fls(2 * ns + 1)];
}

void __kvmeter_go_away(struct kvm_vcpu *vcpu, enum kvmeter_away where);
void __kvmeter_come_back(struct kvm_vcpu *vcpu, unsigned long from_mask);

static inline void kvmeter_begin_halt(struct kvm_vcpu *vcpu)
{
	if (kvmeter_is_timed(vcpu))
		__kvmeter_go_away(vcpu, vcpu->arch.apf.halted ? KVMETER_PAGE_WAIT :
								KVMETER_HALTED);
}

static inline void kvmeter_end_halt(struct kvm_vcpu *vcpu)
{
	if (kvmeter_is_timed(vcpu))
		__kvmeter_come_back(vcpu, BIT(KVMETER_HALTED) | BIT(KVMETER_PAGE_WAIT));
}

/* Call from any context, if a kick has found the vCPU asleep and woken it. */
static inline void kvmeter_note_kick(struct kvm_vcpu *vcpu)
{
	if (kvmeter_is_timed(vcpu))
		WRITE_ONCE(vcpu->kvmeter_timing.kicked_ns, ktime_get_mono_fast_ns());
}

static inline void kvmeter_vcpu_put(struct kvm_vcpu *vcpu)
{
	if (!kvmeter_is_timed(vcpu))
		return;

	if (!vcpu->scheduled_out)
		__kvmeter_go_away(vcpu, KVMETER_USERSPACE);
	else if (task_is_runnable(current))
		__kvmeter_go_away(vcpu, KVMETER_PREEMPTED);
	else
		__kvmeter_go_away(vcpu, KVMETER_BLOCKED);
}

static inline void kvmeter_vcpu_load(struct kvm_vcpu *vcpu)
{
	if (!kvmeter_is_timed(vcpu))
		return;

	/* Every ioctl but KVM_RUN is part of the time in userspace. */
	if (vcpu->scheduled_out)
		__kvmeter_come_back(vcpu, BIT(KVMETER_PREEMPTED) | BIT(KVMETER_BLOCKED));
	else if (vcpu->wants_to_run)
		__kvmeter_come_back(vcpu, BIT(KVMETER_USERSPACE) | BIT(KVMETER_STARTING));
}

void kvmeter_set_timing(struct kvm_vcpu *vcpu, bool on);
int kvmeter_timing_attr(struct kvm_vcpu *vcpu, unsigned int ioctl,
			struct kvm_device_attr *attr);

#endif /* __KVM_X86_KVMETER_TIMING_H */
