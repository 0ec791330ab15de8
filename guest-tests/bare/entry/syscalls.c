// SPDX-License-Identifier: GPL-2.0-or-later
#include "entry.h"

#define SOFTWARE_VECTOR 0x80

extern char return_by_sysret[], return_by_iret[], return_from_interrupt[];

TIMED(by_syscall, syscall())
TIMED(by_interrupt, asm volatile("int %0" : : "i"(SOFTWARE_VECTOR) : "memory"))

void time_syscalls(void)
{
	wrmsr(MSR_LSTAR, (u64)return_by_sysret);
	benchmark("syscall-sysret", try_in_user, by_syscall);
	wrmsr(MSR_LSTAR, (u64)return_by_iret);
	benchmark("syscall-iret", try_in_user, by_syscall);
	set_vector(SOFTWARE_VECTOR, return_from_interrupt);
	benchmark("int-iret", try_in_user, by_interrupt);
}
