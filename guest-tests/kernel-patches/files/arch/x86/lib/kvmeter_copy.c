// SPDX-License-Identifier: GPL-2.0
/* The length from which a user copy is done by REP MOVSB. */
#include <linux/cache.h>
#include <linux/kvmeter_switch.h>

#include <asm/cpufeature.h>

#define STOCK_CUTOFF	64
#define MAX_CUTOFF	4096

__visible unsigned long kvmeter_copy_cutoff __read_mostly = STOCK_CUTOFF;

static int set_cutoff(const char *text, const struct kernel_param *param)
{
	unsigned long cutoff;

	if (kstrtoul(text, 0, &cutoff) || cutoff > MAX_CUTOFF)
		return -EINVAL;

	/*
	 * With FSRM there is no cut-off.  Without ERMS, the code for long copies
	 * moves a whole word before it looks at the length.
	 */
	if (cutoff != STOCK_CUTOFF &&
	    (boot_cpu_has(X86_FEATURE_FSRM) || !boot_cpu_has(X86_FEATURE_ERMS)))
		return -EOPNOTSUPP;

	kvmeter_copy_cutoff = cutoff;
	return 0;
}

static const struct kernel_param_ops cutoff_ops = {
	.set = set_cutoff,
	.get = param_get_ulong,
};

kvmeter_param(copy_cutoff, &cutoff_ops, &kvmeter_copy_cutoff, 0444);
