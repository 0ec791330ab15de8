// SPDX-License-Identifier: GPL-2.0
/* Redundant CR3 writes on each system call, whose slope is the cost of one. */
#include <linux/kvmeter_switch.h>

#include <asm/cpufeature.h>
#include <asm/processor-flags.h>
#include <asm/special_insns.h>

#include "kvmeter_cr3.h"

#define MAX_WRITES 64

DEFINE_STATIC_KEY_FALSE(kvmeter_writes_cr3);
static unsigned int writes __read_mostly;

noinstr void kvmeter_rewrite_cr3(void)
{
	unsigned long cr3;
	unsigned int left;

	asm volatile("mov %%cr3, %0" : "=r" (cr3));

	/* As PTI does. */
	if (cpu_feature_enabled(X86_FEATURE_PCID))
		cr3 |= CR3_NOFLUSH;

	for (left = READ_ONCE(writes); left; left--)
		asm volatile("mov %0, %%cr3" : : "r" (cr3) : "memory");
}

static int set_writes(const char *text, const struct kernel_param *param)
{
	int error;

	if (cpu_feature_enabled(X86_FEATURE_XENPV))
		return -EOPNOTSUPP;

	error = param_set_uint_minmax(text, param, 0, MAX_WRITES);
	if (error)
		return error;

	/* Zero, too, takes the call, so that only the writes differ. */
	static_branch_enable(&kvmeter_writes_cr3);
	return 0;
}

static const struct kernel_param_ops writes_ops = {
	.set = set_writes,
	.get = param_get_uint,
};

kvmeter_param(extra_cr3_writes, &writes_ops, &writes, 0444);
