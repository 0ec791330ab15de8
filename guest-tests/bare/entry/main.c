// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * What it costs to enter the kernel and the hypervisor. Each case is a region of its own name.
 *
 * samples=N     operations in each case (1000)
 * count         print no times: for a run with traps, whose times would mean nothing
 * trace         repeat each case between the marks at which a lab traces
 * only GROUP... run only these of: syscalls faults paging pti exits ipi nested
 */
#include "entry.h"

TIMED(empty, )

int main(void)
{
	printf("INFO: pcid=%d invpcid=%d\n", has_pcid(), has_invpcid());
	wrmsr(MSR_STAR, (u64)(USER_CS - 16) << 48 | (u64)KERNEL_CS << 32);
	/* KVM's paths would change at the moment that the firmware's timer became pending. */
	outb(PIC_MASK_PORT, 0xff);

	benchmark("empty", try_in_user, empty);
	if (is_wanted("syscalls"))
		time_syscalls();
	if (is_wanted("faults"))
		time_faults();
	if (is_wanted("paging"))
		time_paging();
	if (is_wanted("pti"))
		time_pti();
	if (is_wanted("exits"))
		time_exits();
	if (is_wanted("exits") || is_wanted("ipi"))
		time_apic(is_wanted("exits"), is_wanted("ipi"));
	if (is_wanted("nested"))
		time_nested();
	return report_summary();
}
