/* SPDX-License-Identifier: GPL-2.0-or-later */
#ifndef ENTRY_H
#define ENTRY_H

#include "timing.h"

#define LARGE_PAGE_SIZE (2ul << 20)
#define MIB(count) ((u64)(count) << 20)

/* Guest-physical memory: the image, the working set, and pages that nothing has touched. */
#define WORKING_SET_START MIB(16)
#define FRESH_START MIB(32)
#define FRESH_END MIB(240)

#define PIC_MASK_PORT 0x21

static inline void syscall(void)
{
	asm volatile("syscall" : : : "rax", "rcx", "r11", "memory");
}

void time_syscalls(void);
void time_faults(void);
void time_paging(void);
void time_pti(void);
void time_exits(void);
/* The last cases of the group "exits", and the group "ipi". */
void time_apic(bool exits, bool ipi);
void time_nested(void);

#endif
