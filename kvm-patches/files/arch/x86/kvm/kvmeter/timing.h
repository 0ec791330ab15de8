/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_KVMETER_TIMING_H
#define __KVM_X86_KVMETER_TIMING_H

#include <linux/jump_label_ratelimit.h>
#include <linux/kvm_host.h>
#include <linux/math64.h>

#include "kvmeter/paging.h"

#define KVMETER_HIST_DESC(class)						\
	KVMETER_DESC("exit_class_" #class "_hist",				\
		     timing.hist[KVMETER_CLASS(class)], LOG_HIST, SECONDS, -9,	\
		     KVMETER_HIST_BUCKETS)

extern struct static_key_false_deferred kvmeter_timing_key;
extern const u8 kvmeter_class_of[KVMETER_REASON_END];

static __always_inline bool kvmeter_is_timed(struct kvm_vcpu *vcpu)
{
	return static_branch_unlikely(&kvmeter_timing_key.key) &&
	       vcpu->kvmeter_timing.ns_per_cycle;
}

/* Count an exit and start its clock.  IRQs are off. */
static __always_inline void kvmeter_open_exit(struct kvm_vcpu *vcpu,
					      unsigned long reason)
{
	kvmeter_count_exit(vcpu, reason);

	if (kvmeter_is_timed(vcpu)) {
		vcpu->kvmeter_timing.reason = reason;
		vcpu->kvmeter_timing.start_tsc = rdtsc();
	}
}

/*
 * Charge the last exit with its time.  IRQs are off, and kvmeter_open_exit()
 * follows before they are on again.
 */
static __always_inline void kvmeter_close_exit(struct kvm_vcpu *vcpu)
{
	struct kvmeter_timing_state *state = &vcpu->kvmeter_timing;
	struct kvmeter_timing_stat *stat = &vcpu->stat.timing;
	unsigned long reason;
	s64 cycles;
	u64 ns;

	if (!static_branch_unlikely(&kvmeter_timing_key.key))
		return;

	reason = state->reason;
	if (reason == KVMETER_NO_REASON)
		return;

	/* A write to the host's TSC must not show as centuries. */
	cycles = rdtsc() - state->start_tsc;
	if (unlikely(cycles < 0))
		return;

	ns = mul_u64_u64_shr(cycles, state->ns_per_cycle, 32);
	stat->exit_ns[KVMETER_SLOT(reason)] += ns;
	KVM_STATS_LOG_HIST_UPDATE(stat->hist[kvmeter_class_of[reason]], ns);
}

void __kvmeter_go_away(struct kvm_vcpu *vcpu, enum kvmeter_away where);
void __kvmeter_come_back(struct kvm_vcpu *vcpu, unsigned long from_mask);

static inline void kvmeter_begin_halt(struct kvm_vcpu *vcpu)
{
	if (kvmeter_is_timed(vcpu))
		__kvmeter_go_away(vcpu, KVMETER_HALTED);
}

static inline void kvmeter_end_halt(struct kvm_vcpu *vcpu)
{
	if (kvmeter_is_timed(vcpu))
		__kvmeter_come_back(vcpu, BIT(KVMETER_HALTED));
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
