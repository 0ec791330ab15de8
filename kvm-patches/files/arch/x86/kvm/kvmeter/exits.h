/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_KVMETER_EXITS_H
#define __KVM_X86_KVMETER_EXITS_H

#include <linux/kvm_host.h>

/* Like STATS_DESC(), for a stat whose name is not that of its field. */
#define KVMETER_DESC(_name, field, type, unit, exp, size)		\
{									\
	STATS_DESC_COMMON(KVM_STATS_TYPE_##type, KVM_STATS_UNIT_##unit,	\
			  KVM_STATS_BASE_POW10, exp, size, 0),		\
	.offset = offsetof(struct kvm_vcpu_stat, field),		\
	.name = _name,							\
}

#define KVMETER_COUNTER(name, field)					\
	KVMETER_DESC(name, field, CUMULATIVE, NONE, 0, 1)
#define KVMETER_NSEC(name, field)					\
	KVMETER_DESC(name, field, CUMULATIVE, SECONDS, -9, 1)

/*
 * Call exactly once on every path through the vendor's vcpu_run(), whether or
 * not the guest ran.  That is what makes the reasons sum to stat.exits.
 */
static __always_inline void kvmeter_count_exit(struct kvm_vcpu *vcpu,
					       unsigned long reason)
{
	++vcpu->stat.exit_reason[KVMETER_SLOT(reason)];
}

#endif /* __KVM_X86_KVMETER_EXITS_H */
