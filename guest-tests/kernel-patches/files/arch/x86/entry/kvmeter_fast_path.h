/* SPDX-License-Identifier: GPL-2.0 */
/*
 * An imitation of the 64-bit system call fast path that 4.16 removed: leave the
 * callee-saved registers where they are, unless someone needs all of pt_regs.
 */
#ifndef _X86_ENTRY_KVMETER_FAST_PATH_H
#define _X86_ENTRY_KVMETER_FAST_PATH_H

#include "kvmeter_features.h"

/* What kvmeter_fast_syscall() leaves to do. */
#define KVMETER_FAST_DONE	0	/* only SYSRET */
#define KVMETER_FAST_EXIT_WORK	1	/* kvmeter_finish_syscall() */
#define KVMETER_FAST_DECLINED	2	/* all of do_syscall_64() */

#ifndef __ASSEMBLY__
struct pt_regs;

__visible int kvmeter_fast_syscall(struct pt_regs *regs, int nr);
__visible bool kvmeter_finish_syscall(struct pt_regs *regs);
#endif

#endif
