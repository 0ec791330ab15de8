/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_KVMETER_SAMPLES_H
#define __KVM_X86_KVMETER_SAMPLES_H

#include <linux/kvm_host.h>

void kvmeter_create_samples_file(struct kvm_vcpu *vcpu, struct dentry *dir);
void kvmeter_stop_sampling(struct kvm_vcpu *vcpu);

#endif /* __KVM_X86_KVMETER_SAMPLES_H */
