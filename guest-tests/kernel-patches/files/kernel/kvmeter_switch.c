// SPDX-License-Identifier: GPL-2.0
/* A parameter whose value is the state of a static key. */
#include <linux/kstrtox.h>
#include <linux/kvmeter_switch.h>
#include <linux/sysfs.h>

static int set_key(const char *text, const struct kernel_param *param)
{
	struct static_key_false *key = param->arg;
	bool on;

	if (kstrtobool(text, &on))
		return -EINVAL;

	if (on)
		static_branch_enable(key);
	else
		static_branch_disable(key);
	return 0;
}

static int get_key(char *buffer, const struct kernel_param *param)
{
	struct static_key_false *key = param->arg;

	return sysfs_emit(buffer, "%d\n", static_key_enabled(key));
}

const struct kernel_param_ops kvmeter_key_ops = {
	.set = set_key,
	.get = get_key,
};
