// SPDX-License-Identifier: GPL-2.0-or-later
#include "entry.h"

#define OTHER_PCID 5

TIMED(cr3_flush, write_cr3((u64)pml4))
TIMED(cr3_noflush, write_cr3((u64)pml4 | CR3_NOFLUSH))
TIMED(one_page, invlpg(WORKING_SET_START))
TIMED(address, invpcid(INVPCID_ADDRESS, OTHER_PCID, WORKING_SET_START))
TIMED(context, invpcid(INVPCID_CONTEXT, OTHER_PCID, 0))
TIMED(all_global, invpcid(INVPCID_ALL_GLOBAL, 0, 0))
TIMED(all_nonglobal, invpcid(INVPCID_ALL_NONGLOBAL, 0, 0))

void time_paging(void)
{
	benchmark("invlpg", try_in_kernel, one_page);
	benchmark("cr3-without-pcid", try_in_kernel, cr3_flush);
	if (!has_pcid()) {
		report_skip("cr3-flush, cr3-noflush and invpcid need PCID");
		return;
	}

	write_cr4(read_cr4() | CR4_PCIDE);
	benchmark("cr3-flush", try_in_kernel, cr3_flush);
	benchmark("cr3-noflush", try_in_kernel, cr3_noflush);
	if (has_invpcid()) {
		benchmark("invpcid-address", try_in_kernel, address);
		benchmark("invpcid-context", try_in_kernel, context);
		benchmark("invpcid-all-global", try_in_kernel, all_global);
		benchmark("invpcid-all-nonglobal", try_in_kernel, all_nonglobal);
	} else {
		report_skip("invpcid needs INVPCID");
	}
	write_cr4(read_cr4() & ~CR4_PCIDE);
}
