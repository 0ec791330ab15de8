// SPDX-License-Identifier: GPL-2.0
/* Boot parameters whose values are the features of kvmeter_features.h. */
#include <linux/kstrtox.h>
#include <linux/kvmeter_switch.h>
#include <linux/sysfs.h>

#include <asm/cpufeature.h>

#include "kvmeter_features.h"

static int set_feature(const char *text, const struct kernel_param *param)
{
	unsigned long feature = (unsigned long)param->arg;
	bool on;

	if (kstrtobool(text, &on))
		return -EINVAL;

	if (!on) {
		clear_cpu_cap(&boot_cpu_data, feature);
		clear_bit(feature, (unsigned long *)cpu_caps_set);
		return 0;
	}

	/* These enter the kernel by other code. */
	if (cpu_feature_enabled(X86_FEATURE_FRED) ||
	    cpu_feature_enabled(X86_FEATURE_XENPV))
		return -EOPNOTSUPP;

	setup_force_cpu_cap(feature);
	return 0;
}

static int get_feature(char *buffer, const struct kernel_param *param)
{
	unsigned long feature = (unsigned long)param->arg;

	return sysfs_emit(buffer, "%d\n", boot_cpu_has(feature));
}

static const struct kernel_param_ops feature_ops = {
	.set = set_feature,
	.get = get_feature,
};

#define feature_param(name, feature) \
	kvmeter_param(name, &feature_ops, (void *)(feature), 0444)

feature_param(stamps, X86_FEATURE_KVMETER_STAMPS);
feature_param(trampoline, X86_FEATURE_KVMETER_TRAMPOLINE);
feature_param(fast_path, X86_FEATURE_KVMETER_FAST_PATH);
