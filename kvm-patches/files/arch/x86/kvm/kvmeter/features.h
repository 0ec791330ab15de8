/* SPDX-License-Identifier: GPL-2.0 */
#ifndef __KVM_X86_KVMETER_FEATURES_H
#define __KVM_X86_KVMETER_FEATURES_H

#include <linux/kvm_host.h>

int kvmeter_cpuid_attr(struct kvm_vcpu *vcpu, unsigned int ioctl,
		       struct kvm_device_attr *attr);

#endif /* __KVM_X86_KVMETER_FEATURES_H */
