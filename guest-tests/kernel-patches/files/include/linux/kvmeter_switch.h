/* SPDX-License-Identifier: GPL-2.0 */
/* Switches for measurements, set as kvmeter.NAME=VALUE on the command line. */
#ifndef _LINUX_KVMETER_SWITCH_H
#define _LINUX_KVMETER_SWITCH_H

#include <linux/jump_label.h>
#include <linux/moduleparam.h>

extern const struct kernel_param_ops kvmeter_key_ops;

#define kvmeter_param(name, ops, arg, perm) \
	__module_param_call("kvmeter.", name, ops, arg, perm, -1, 0)

/* The static key kvmeter_NAME, which root can also flip in sysfs. */
#define kvmeter_key_param(name) \
	kvmeter_param(name, &kvmeter_key_ops, &kvmeter_##name, 0644)

#endif
