/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_VMX_KVMETER_TRAPS_H
#define __KVM_X86_VMX_KVMETER_TRAPS_H

#include "kvmeter/traps.h"
#include "vmx.h"

/* INVLPG exiting is also what makes INVPCID exit. */
#define VMX_KVMETER_COUPLED_EVENTS \
	(KVMETER_EVENT_INVPCID | KVMETER_EVENT_INVLPG)

/* Not CR3-store exiting: PTI reads CR3 before each write. */
#define VMX_KVMETER_CONTROLS \
	(CPU_BASED_CR3_LOAD_EXITING | CPU_BASED_INVLPG_EXITING)

/* The execution controls that the traps need in the current VMCS. */
static inline u32 vmx_kvmeter_controls(struct kvm_vcpu *vcpu)
{
	u32 controls = 0;

	if (kvmeter_is_trapped(vcpu, KVMETER_EVENT_CR3))
		controls |= CPU_BASED_CR3_LOAD_EXITING;
	if (kvmeter_is_trapped(vcpu, VMX_KVMETER_COUPLED_EVENTS))
		controls |= CPU_BASED_INVLPG_EXITING;

	return controls;
}

/* Whether KVM has its identity map in CR3, see vmx_set_cr0(). */
static inline bool vmx_kvmeter_cr3_is_stuffed(struct kvm_vcpu *vcpu)
{
	return !enable_unrestricted_guest && !is_paging(vcpu);
}

static inline void vmx_kvmeter_update_traps(struct kvm_vcpu *vcpu)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	u32 controls;

	/* The traps are for vmcs01 alone; nested_vmx_vmexit() catches up. */
	if (!enable_ept || is_guest_mode(vcpu))
		return;

	controls = vmx_kvmeter_controls(vcpu);
	if (vmx_kvmeter_cr3_is_stuffed(vcpu))
		controls |= CPU_BASED_CR3_LOAD_EXITING;

	/*
	 * With CR3-load exiting set, vmx_cache_reg() takes the cached CR3 for
	 * the truth.  Bring it up to date while the VMCS is still being read.
	 */
	if (controls & ~exec_controls_get(vmx) & CPU_BASED_CR3_LOAD_EXITING)
		kvm_read_cr3(vcpu);

	exec_controls_set(vmx, (exec_controls_get(vmx) & ~VMX_KVMETER_CONTROLS) |
			       controls);
}

#endif /* __KVM_X86_VMX_KVMETER_TRAPS_H */
