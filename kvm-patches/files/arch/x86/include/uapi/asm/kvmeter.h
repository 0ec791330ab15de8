/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
#ifndef _UAPI_ASM_X86_KVMETER_H
#define _UAPI_ASM_X86_KVMETER_H

/*
 * See Documentation/virt/kvm/x86/kvmeter.rst.  Each number below is both a
 * capability and a group of vCPU attributes, whose only attribute is 0.  They
 * spell "KVM" and a digit, far from anything that upstream will hand out.
 */
#include <linux/types.h>

#define KVMETER_TRAPS		0x4b564d31
#define KVMETER_TIMING		0x4b564d32
#define KVMETER_CPUID		0x4b564d33

#define KVMETER_EVENT_CR3	(1 << 0)
#define KVMETER_EVENT_INVPCID	(1 << 1)
#define KVMETER_EVENT_INVLPG	(1 << 2)

struct kvmeter_traps {
	__u32 events;
	/* Stop trapping after this many exits; 0 means never. */
	__u32 budget;
};

/* Guest CPUID, of which only the bits that may change are used. */
struct kvmeter_cpuid {
	__u32 leaf_1_ecx;
	__u32 leaf_7_ebx;
	__u32 leaf_7_ecx;
	__u32 leaf_7_edx;
	__u32 leaf_80000008_ebx;
	__u32 reserved[3];
};

#endif /* _UAPI_ASM_X86_KVMETER_H */
