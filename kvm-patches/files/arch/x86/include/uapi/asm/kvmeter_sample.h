/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
#ifndef _UAPI_ASM_X86_KVMETER_SAMPLE_H
#define _UAPI_ASM_X86_KVMETER_SAMPLE_H

#include <linux/types.h>

/* The registers are L2's, and no memory was read. */
#define KVMETER_SAMPLE_L2	(1 << 0)

/* The guest's state at one exit, as the file kvmeter_samples gives it. */
struct kvmeter_sample {
	/* CLOCK_MONOTONIC */
	__u64 time_ns;
	__u64 rip;
	__u64 rsp;
	__u64 rbp;
	__u64 cr3;
	/* How many exits this sample stands for. */
	__u32 period;
	/* How many samples had found the buffer full when this one was read. */
	__u32 lost;
	/* How many bytes of @stack could be read.  The rest are undefined. */
	__u16 stack_size;
	__u8 cpl;
	__u8 flags;
	/* As in the name of its stat, and padded with NULs. */
	char reason[20];
	/* Whatever the guest has there, or NULs.  It need not end in a NUL. */
	char task_name[16];
	/* From RSP upwards. */
	__u8 stack[936];
};

#endif /* _UAPI_ASM_X86_KVMETER_SAMPLE_H */
