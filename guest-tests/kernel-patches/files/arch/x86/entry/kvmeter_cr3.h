/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _X86_ENTRY_KVMETER_CR3_H
#define _X86_ENTRY_KVMETER_CR3_H

#include <linux/jump_label.h>

DECLARE_STATIC_KEY_FALSE(kvmeter_writes_cr3);

void kvmeter_rewrite_cr3(void);

/* Interrupts must be off, or CR3 could change between the read and the writes. */
static __always_inline void kvmeter_extra_cr3_writes(void)
{
	if (static_branch_unlikely(&kvmeter_writes_cr3))
		kvmeter_rewrite_cr3();
}

#endif
