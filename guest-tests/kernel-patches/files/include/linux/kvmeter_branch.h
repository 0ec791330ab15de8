/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _LINUX_KVMETER_BRANCH_H
#define _LINUX_KVMETER_BRANCH_H

#include <linux/static_call.h>

DECLARE_STATIC_CALL(kvmeter_branch_variant, void(void));

/* A branch that is never taken, guarded as kvmeter.branch= says. */
static __always_inline void kvmeter_branch(void)
{
	static_call_cond(kvmeter_branch_variant)();
}

#endif
