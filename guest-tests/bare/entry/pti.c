// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * A system call, and then a read from each 4 KiB of a working set. Under PTI without PCID, the
 * call empties the TLB and the reads refill it. A case is called pti-MODE-PAGESIZE-WORKINGSET.
 */
#include "entry.h"

#define SMALL_SLOT 2
#define MAX_PAGES 4096
/* As in Linux: the user's tables are the kernel's next page, and its PCID has bit 11 set. */
#define KERNEL_PCID 0x001
#define USER_PCID 0x801

extern char return_by_sysret[], switch_page_tables[];

u64 pti_kernel_cr3, pti_user_cr3;

static u64 pml4_pair[2][512] __attribute__((aligned(2 * PAGE_SIZE)));
PAGE_TABLE(pdpt);
PAGE_TABLE(directory);
static u64 page_tables[MAX_PAGES] __attribute__((aligned(PAGE_SIZE)));

static u64 base, pages;

static inline void read_working_set(void)
{
	/* A different line of each page, so that they do not all compete for one set of the cache. */
	for (u64 page = 0; page < pages; page++)
		(void)*(volatile u8 *)(base + page * PAGE_SIZE + page % 64 * 64);
}

TIMED(call_and_read, syscall(); read_working_set())

/* The identity map has the working set in 2 MiB pages. Map it again in 4 KiB pages. */
static void map_working_set(void)
{
	for (u64 page = 0; page < MAX_PAGES; page++) {
		u64 frame = WORKING_SET_START + page * PAGE_SIZE;

		/* Written, so that the host backs each page with one of its own. */
		*(volatile u8 *)frame = 1;
		page_tables[page] = frame | PTE_PRESENT_WRITABLE_USER;
		directory[page / 512] = (u64)&page_tables[page / 512 * 512] | PTE_PRESENT_WRITABLE_USER;
	}
	pdpt[0] = (u64)directory | PTE_PRESENT_WRITABLE_USER;
	for (int side = 0; side < 2; side++) {
		pml4_pair[side][0] = pml4[0];
		pml4_pair[side][SMALL_SLOT] = (u64)pdpt | PTE_PRESENT_WRITABLE_USER;
	}
}

static char *append(char *end, const char *text)
{
	while ((*end = *text++))
		end++;
	return end;
}

static void sweep(const char *mode, char *entry, u64 kernel_bits, u64 user_bits)
{
	static const struct {
		const char *name;
		u64 pages;
	} sizes[] = { { "16K", 4 }, { "256K", 64 }, { "2M", 512 }, { "16M", MAX_PAGES } };
	char name[32];

	pti_kernel_cr3 = (u64)pml4_pair[0] | kernel_bits;
	pti_user_cr3 = (u64)pml4_pair[1] | user_bits;
	wrmsr(MSR_LSTAR, (u64)entry);
	write_cr3(pti_user_cr3 & ~CR3_NOFLUSH);

	for (int large = 0; large < 2; large++) {
		base = large ? WORKING_SET_START : PML4_SLOT(SMALL_SLOT);
		for (u64 size = 0; size < ARRAY_SIZE(sizes); size++) {
			pages = sizes[size].pages;
			append(append(append(name, mode), large ? "-2M-" : "-4K-"), sizes[size].name);
			benchmark(name, try_in_user, call_and_read);
		}
	}
	write_cr3((u64)pml4);
}

void time_pti(void)
{
	if (memory_size() < FRESH_START) {
		report_skip("pti needs 64 MiB of memory");
		return;
	}
	map_working_set();
	sweep("pti-off", return_by_sysret, 0, 0);
	sweep("pti-nopcid", switch_page_tables, 0, 0);
	if (!has_pcid()) {
		report_skip("pti-pcid needs PCID");
		return;
	}
	write_cr4(read_cr4() | CR4_PCIDE);
	sweep("pti-pcid", switch_page_tables, KERNEL_PCID | CR3_NOFLUSH, USER_PCID | CR3_NOFLUSH);
	write_cr4(read_cr4() & ~CR4_PCIDE);
}
