/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_KVMETER_PAGING_H
#define __KVM_X86_KVMETER_PAGING_H

#include <linux/kvm_host.h>

#include <asm/invpcid.h>

#include "kvmeter/exits.h"

#define KVMETER_OBSERVED_DESCS(name, field)					\
	KVMETER_DESC("observed_" name, field.now, INSTANT, BOOLEAN, 0, 1),	\
	KVMETER_COUNTER("observed_" name "_changes", field.changes)

#define KVMETER_INVPCID_DESC(name, type)					\
	KVMETER_COUNTER("invpcid_" name, paging.invpcid[INVPCID_TYPE_##type])

#define KVMETER_PAGING_DESCS()							\
	KVMETER_COUNTER("cr3_writes", paging.cr3_writes),			\
	KVMETER_COUNTER("cr3_writes_flush", paging.cr3_writes_flush),		\
	KVMETER_COUNTER("cr3_writes_noflush", paging.cr3_writes_noflush),	\
	KVMETER_COUNTER("cr3_bit12_flips", paging.cr3_bit12_flips),		\
	KVMETER_INVPCID_DESC("address", INDIV_ADDR),				\
	KVMETER_INVPCID_DESC("context", SINGLE_CTXT),				\
	KVMETER_INVPCID_DESC("all_global", ALL_INCL_GLOBAL),			\
	KVMETER_INVPCID_DESC("all_nonglobal", ALL_NON_GLOBAL),			\
	KVMETER_COUNTER("invlpg_insns", paging.invlpg_insns),			\
	KVMETER_OBSERVED_DESCS("cr3", paging.observed[0]),			\
	KVMETER_OBSERVED_DESCS("invpcid", paging.observed[1]),			\
	KVMETER_OBSERVED_DESCS("invlpg", paging.observed[2])

void kvmeter_set_observed(struct kvm_vcpu *vcpu, struct kvmeter_observed *stat,
			  bool observed);
void kvmeter_observe_events(struct kvm_vcpu *vcpu, u32 trapped);

int kvmeter_set_cr3(struct kvm_vcpu *vcpu, unsigned long cr3);
void kvmeter_invlpg(struct kvm_vcpu *vcpu, gva_t gva);
void kvmeter_count_invpcid(struct kvm_vcpu *vcpu, unsigned long type,
			   unsigned long pcid);

#endif /* __KVM_X86_KVMETER_PAGING_H */
