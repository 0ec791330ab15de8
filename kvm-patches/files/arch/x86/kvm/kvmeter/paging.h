/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_KVMETER_PAGING_H
#define __KVM_X86_KVMETER_PAGING_H

#include <linux/kvm_host.h>

#include <asm/invpcid.h>

#include "kvmeter/exits.h"

#define KVMETER_OBSERVED(name, field)						\
	KVMETER_DESC("observed_" name, field.now, INSTANT, BOOLEAN, 0, 1)
#define KVMETER_OBSERVED_CHANGES(name, field)					\
	KVMETER_COUNTER("observed_" name "_changes", field.changes)
#define KVMETER_INVPCID_DESC(name, type)					\
	KVMETER_COUNTER("invpcid_" name, paging.invpcid[INVPCID_TYPE_##type])

void kvmeter_set_observed(struct kvm_vcpu *vcpu, struct kvmeter_observed *stat,
			  bool observed);
void kvmeter_observe_events(struct kvm_vcpu *vcpu, u32 trapped);

int kvmeter_set_cr3(struct kvm_vcpu *vcpu, unsigned long cr3);
void kvmeter_invlpg(struct kvm_vcpu *vcpu, gva_t gva);
void kvmeter_count_invpcid(struct kvm_vcpu *vcpu, unsigned long type,
			   unsigned long pcid);

#endif /* __KVM_X86_KVMETER_PAGING_H */
