// SPDX-License-Identifier: GPL-2.0
/*
 * A disabled branch behind a static key, and the same behind a tested flag.
 * A static call reaches either at the same cost, so only the guard differs.
 */
#include <linux/kvmeter_branch.h>
#include <linux/kvmeter_switch.h>
#include <linux/printk.h>
#include <linux/string.h>
#include <linux/sysfs.h>

static DEFINE_STATIC_KEY_FALSE(key);
static int flag __read_mostly;

static noinline void complain(void)
{
	pr_warn_once("kvmeter: a disabled branch was taken\n");
}

static void branch_on_key(void)
{
	if (static_branch_unlikely(&key))
		complain();
}

static void branch_on_flag(void)
{
	if (unlikely(READ_ONCE(flag)))
		complain();
}

DEFINE_STATIC_CALL_NULL(kvmeter_branch_variant, void(void));

static const char * const names[] = { "none", "key", "flag" };
static void (* const variants[])(void) = { NULL, branch_on_key, branch_on_flag };
static int chosen;

static int set_branch(const char *text, const struct kernel_param *param)
{
	int index = sysfs_match_string(names, text);

	if (index < 0)
		return index;

	static_call_update(kvmeter_branch_variant, variants[index]);
	chosen = index;
	return 0;
}

static int get_branch(char *buffer, const struct kernel_param *param)
{
	return sysfs_emit(buffer, "%s\n", names[chosen]);
}

static const struct kernel_param_ops branch_ops = {
	.set = set_branch,
	.get = get_branch,
};

kvmeter_param(branch, &branch_ops, NULL, 0444);
