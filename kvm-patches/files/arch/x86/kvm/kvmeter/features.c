// SPDX-License-Identifier: GPL-2.0
/*
 * Change a few CPUID feature bits of a vCPU that has already run.
 *
 * KVM_SET_CPUID2 can't allow that, as the MMU and the PMU keep state that is
 * derived from CPUID and can't be rebuilt.  None of it depends on the bits
 * below.  They reach only the reserved bits of CR4 and the vendor's controls,
 * which are recomputed here, and checks that look them up each time.  And as
 * the vCPU must be as RESET leaves it, none of the features is in use.
 */
#include <linux/kvm_host.h>

#include "cpuid.h"
#include "kvmeter/compat.h"
#include "kvmeter/features.h"
#include "smm.h"
#include "x86.h"

#define F(name) BIT(X86_FEATURE_##name & 31)

#define LEAF_1_ECX		F(PCID)
#define LEAF_7_EBX		(F(FSGSBASE) | F(SMEP) | F(ERMS) | F(INVPCID) | F(SMAP))
#define LEAF_7_ECX		(F(UMIP) | F(PKU))
#define LEAF_7_EDX		(F(FSRM) | F(MD_CLEAR) | F(SPEC_CTRL) | F(INTEL_STIBP) | \
				 F(FLUSH_L1D) | F(SPEC_CTRL_SSBD))
#define LEAF_80000008_EBX	(F(AMD_IBPB) | F(AMD_IBRS) | F(AMD_STIBP) | F(AMD_SSBD) | \
				 F(VIRT_SSBD))

static void replace_bits(struct kvm_vcpu *vcpu, enum cpuid_leafs leaf, u32 *reg,
			 u32 value, u32 changeable)
{
	*reg = (*reg & ~changeable) | (value & changeable);
	kvmeter_cache_features(vcpu, leaf, value, changeable);
}

static int kvmeter_set_features(struct kvm_vcpu *vcpu, struct kvmeter_cpuid *new)
{
	struct kvm_cpuid_entry2 *entry;

	if (memchr_inv(new->reserved, 0, sizeof(new->reserved)))
		return -EINVAL;

	if (vcpu->kvm->arch.has_protected_state || vcpu->arch.guest_state_protected)
		return -EOPNOTSUPP;

	/* CR4.VMXE is set throughout VMX operation, except in SMM. */
	if (kvm_read_cr4(vcpu) || is_paging(vcpu) || is_guest_mode(vcpu) ||
	    is_smm(vcpu))
		return -EBUSY;

	entry = kvm_find_cpuid_entry(vcpu, 1);
	if (entry)
		replace_bits(vcpu, CPUID_1_ECX, &entry->ecx, new->leaf_1_ecx, LEAF_1_ECX);

	entry = kvm_find_cpuid_entry_index(vcpu, 7, 0);
	if (entry) {
		replace_bits(vcpu, CPUID_7_0_EBX, &entry->ebx, new->leaf_7_ebx, LEAF_7_EBX);
		replace_bits(vcpu, CPUID_7_ECX, &entry->ecx, new->leaf_7_ecx, LEAF_7_ECX);
		replace_bits(vcpu, CPUID_7_EDX, &entry->edx, new->leaf_7_edx, LEAF_7_EDX);
	}

	entry = kvm_find_cpuid_entry(vcpu, 0x80000008);
	if (entry)
		replace_bits(vcpu, CPUID_8000_0008_EBX, &entry->ebx,
			     new->leaf_80000008_ebx, LEAF_80000008_EBX);

	kvmeter_after_set_features(vcpu);
	return 0;
}

int kvmeter_cpuid_attr(struct kvm_vcpu *vcpu, unsigned int ioctl,
		       struct kvm_device_attr *attr)
{
	struct kvmeter_cpuid new;

	if (attr->attr || ioctl == KVM_GET_DEVICE_ATTR)
		return -ENXIO;
	if (attr->flags)
		return -EINVAL;
	if (ioctl == KVM_HAS_DEVICE_ATTR)
		return 0;

	if (copy_from_user(&new, u64_to_user_ptr(attr->addr), sizeof(new)))
		return -EFAULT;

	return kvmeter_set_features(vcpu, &new);
}
