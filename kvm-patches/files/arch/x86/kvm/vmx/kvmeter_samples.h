/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_VMX_KVMETER_SAMPLES_H
#define __KVM_X86_VMX_KVMETER_SAMPLES_H

#include "kvmeter_exits.h"

/* The fastpath may have moved the cached RIP past the instruction. */
static unsigned long vmx_kvmeter_last_exit(struct kvm_vcpu *vcpu, u64 *rip, u64 *cr3)
{
	/* Reading the bad memory before the #MC is handled would be fatal. */
	if (is_machine_check(vmx_get_intr_info(vcpu)))
		return KVMETER_NO_REASON;

	*rip = vmcs_readl(GUEST_RIP);
	*cr3 = kvm_read_cr3(vcpu);
	return vmx_kvmeter_decode_reason(vcpu);
}

#endif /* __KVM_X86_VMX_KVMETER_SAMPLES_H */
