// SPDX-License-Identifier: GPL-2.0
/*
 * Time the host's handling of each exit, from VM-Exit to the next VM-Enter.
 *
 * The clock stops whenever the vCPU is away: halted, in userspace or scheduled
 * out.  A vCPU changes CPU only while away, so handling can be timed with the
 * raw TSC, synchronized or not.  Time away is taken from the monotonic clock.
 */
#include <linux/kvm_host.h>
#include <linux/timekeeping.h>

#include "kvmeter/compat.h"
#include "kvmeter/timing.h"

/* Deferred, so that toggling can't make the host patch text without pause. */
#define DEFINE_RATE_LIMITED_KEY(name) DEFINE_STATIC_KEY_DEFERRED_FALSE(name, HZ)

DEFINE_RATE_LIMITED_KEY(kvmeter_timing_key);
KVMETER_EXPORT(kvmeter_timing_key);

const u8 kvmeter_class_of[KVMETER_REASON_END] = {
#define KVMETER_ROW(name, class) \
	[KVMETER_REASON(name)] = KVMETER_CLASS(class)
#include <asm/kvmeter_reasons.h>
};
KVMETER_EXPORT(kvmeter_class_of);

/* The first reason to be away holds: a halted vCPU is also scheduled out. */
void __kvmeter_go_away(struct kvm_vcpu *vcpu, enum kvmeter_away where)
{
	struct kvmeter_timing_state *state = &vcpu->kvmeter_timing;

	/* The preempt notifiers come here too. */
	guard(preempt)();

	if (state->away != KVMETER_NOT_AWAY)
		return;

	state->start_tsc -= rdtsc();
	state->away = where;
	state->away_since_ns = ktime_get_mono_fast_ns();
}

void __kvmeter_come_back(struct kvm_vcpu *vcpu, unsigned long from_mask)
{
	struct kvmeter_timing_state *state = &vcpu->kvmeter_timing;
	s64 ns;

	guard(preempt)();

	if (!(from_mask & BIT(state->away)))
		return;

	ns = ktime_get_mono_fast_ns() - state->away_since_ns;
	if (state->away < KVMETER_NR_AWAY_TOTALS && ns > 0)
		vcpu->stat.timing.away_ns[state->away] += ns;

	state->away = KVMETER_NOT_AWAY;
	state->start_tsc += rdtsc();
}

/* Even when it changes nothing else, this leaves the current exit untimed. */
void kvmeter_set_timing(struct kvm_vcpu *vcpu, bool on)
{
	struct kvmeter_timing_state *state = &vcpu->kvmeter_timing;
	bool was_on = state->ns_per_cycle;

	if (on && !was_on)
		static_branch_deferred_inc(&kvmeter_timing_key);

	scoped_guard(preempt) {
		state->reason = KVMETER_NO_REASON;
		state->away = KVMETER_STARTING;
		state->ns_per_cycle = on ? div_u64((u64)NSEC_PER_MSEC << 32, tsc_khz) : 0;
	}
	kvmeter_set_observed(vcpu, &vcpu->stat.timing.observed, on);

	if (was_on && !on)
		static_branch_slow_dec_deferred(&kvmeter_timing_key);
}

int kvmeter_timing_attr(struct kvm_vcpu *vcpu, unsigned int ioctl,
			struct kvm_device_attr *attr)
{
	u32 __user *uaddr = u64_to_user_ptr(attr->addr);
	u32 on;

	if (attr->attr || !tsc_khz)
		return -ENXIO;
	if (attr->flags)
		return -EINVAL;

	switch (ioctl) {
	case KVM_GET_DEVICE_ATTR:
		on = !!vcpu->kvmeter_timing.ns_per_cycle;
		return put_user(on, uaddr);
	case KVM_SET_DEVICE_ATTR:
		if (get_user(on, uaddr))
			return -EFAULT;
		if (on > 1)
			return -EINVAL;

		kvmeter_set_timing(vcpu, on);
		return 0;
	default:
		return 0;
	}
}
