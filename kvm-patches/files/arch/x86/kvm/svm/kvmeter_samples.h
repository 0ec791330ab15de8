/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_SVM_KVMETER_SAMPLES_H
#define __KVM_X86_SVM_KVMETER_SAMPLES_H

#include "kvmeter_exits.h"

/* The fastpath may have moved the cached RIP, and the cached CR3 may be stale. */
static unsigned long svm_kvmeter_last_exit(struct kvm_vcpu *vcpu, u64 *rip, u64 *cr3)
{
	struct vcpu_svm *svm = to_svm(vcpu);

	/* Reading the bad memory before the #MC is handled would be fatal. */
	if (svm_kvmeter_code(svm) == SVM_EXIT_EXCP_BASE + MC_VECTOR)
		return KVMETER_NO_REASON;

	*rip = svm->vmcb->save.rip;
	*cr3 = npt_enabled ? svm->vmcb->save.cr3 : kvm_read_cr3(vcpu);
	return svm_kvmeter_decode_reason(svm);
}

#endif /* __KVM_X86_SVM_KVMETER_SAMPLES_H */
