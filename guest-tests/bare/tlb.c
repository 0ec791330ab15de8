// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Move a user's page from the kernel's PCID, invalidate it in each way, and look for the old one.
 *
 * A trapped invalidation is done by KVM, so this finds one that KVM forgets. But it can only where
 * translations outlive an exit. The control, which invalidates nothing, shows whether they do.
 */
#include "guest.h"

#define ROUNDS 200
#define KERNEL_PCID 0x001
#define USER_PCID 0x801
#define ADDRESS PML4_SLOT(1)
#define PTE_ACCESSED_DIRTY 0x60

PAGE_TABLE(kernel_pml4);
PAGE_TABLE(user_pml4);
PAGE_TABLE(pdpt);
PAGE_TABLE(directory);
PAGE_TABLE(table);
/* Each begins with its own number. */
static u64 frames[2][512] __attribute__((aligned(PAGE_SIZE))) = { { 0 }, { 1 } };
static volatile u64 seen;

static void switch_to(const u64 *root, u64 pcid)
{
	write_cr3((u64)root | pcid | CR3_NOFLUSH);
}

static void only_exit(void)
{
	cpuid(0, EAX);
}

static void by_address(void)
{
	invpcid(INVPCID_ADDRESS, USER_PCID, ADDRESS);
}

static void by_context(void)
{
	invpcid(INVPCID_CONTEXT, USER_PCID, 0);
}

static void all_global(void)
{
	invpcid(INVPCID_ALL_GLOBAL, 0, 0);
}

static void all_nonglobal(void)
{
	invpcid(INVPCID_ALL_NONGLOBAL, 0, 0);
}

static void by_cr3(void)
{
	write_cr3((u64)user_pml4 | USER_PCID);
}

static void by_invlpg(void)
{
	switch_to(user_pml4, USER_PCID);
	invlpg(ADDRESS);
}

static void read_page(u64 address)
{
	seen = *(volatile u64 *)address;
}

static u64 frame_that_user_sees(void)
{
	switch_to(user_pml4, USER_PCID);
	if (try_in_user(read_page, ADDRESS) != NO_FAULT)
		seen = ~0ul;
	switch_to(kernel_pml4, KERNEL_PCID);
	return seen;
}

static void map_frame(int frame)
{
	*(volatile u64 *)table = (u64)frames[frame] | PTE_PRESENT_WRITABLE_USER | PTE_ACCESSED_DIRTY;
}

static int stale_reads(void (*invalidate)(void))
{
	int stale = 0;

	REPEAT(ROUNDS) {
		map_frame(0);
		by_cr3();
		frame_that_user_sees();
		map_frame(1);
		invalidate();
		stale += frame_that_user_sees() != 1;
	}
	return stale;
}

int main(void)
{
	static const struct {
		const char *name;
		void (*invalidate)(void);
		bool needs_invpcid;
	} ways[] = {
		{ "invpcid-address", by_address, true },
		{ "invpcid-context", by_context, true },
		{ "invpcid-all-global", all_global, true },
		{ "invpcid-all-nonglobal", all_nonglobal, true },
		{ "cr3-write", by_cr3, false },
		{ "invlpg", by_invlpg, false },
	};

	if (!has_pcid()) {
		report_skip("there is no PCID");
		return report_summary();
	}
	directory[0] = (u64)table | PTE_PRESENT_WRITABLE_USER;
	pdpt[0] = (u64)directory | PTE_PRESENT_WRITABLE_USER;
	kernel_pml4[0] = user_pml4[0] = pml4[0];
	user_pml4[1] = (u64)pdpt | PTE_PRESENT_WRITABLE_USER;
	write_cr4(read_cr4() | CR4_PCIDE);

	printf("INFO: control stale=%d of %d\n", stale_reads(only_exit), ROUNDS);
	for (u64 i = 0; i < ARRAY_SIZE(ways); i++) {
		int stale;

		if (ways[i].needs_invpcid && !has_invpcid()) {
			report_skip("%s needs INVPCID", ways[i].name);
			continue;
		}
		stale = stale_reads(ways[i].invalidate);
		report(!stale, "%s stale=%d of %d", ways[i].name, stale, ROUNDS);
	}
	return report_summary();
}
