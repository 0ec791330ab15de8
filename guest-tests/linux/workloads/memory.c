// SPDX-License-Identifier: GPL-2.0-or-later
/* Page faults, and system calls amid reads that need the TLB. */
#include <err.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "workload.h"

#define PAGES_AT_ONCE 2048
#define CACHE_LINE 64

static void touch_new_pages(long count)
{
	while (count) {
		long pages = count < PAGES_AT_ONCE ? count : PAGES_AT_ONCE;
		volatile char *start = map_pages(pages * PAGE, false);

		for (long page = 0; page < pages; page++)
			start[page * PAGE] = 1;
		munmap((void *)start, pages * PAGE);
		count -= pages;
	}
}
WORKLOAD(page_fault, "page-fault", touch_new_pages);

static char *working_set;
static long set_pages, reads_per_call;

static long faults_so_far(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_minflt;
}

static void touch_working_set(void)
{
	bool huge = number_argument("huge", 0, 0);
	long faults;

	set_pages = number_argument("size", 1 << 20, PAGE) / PAGE;
	reads_per_call = number_argument("reads", 256, 0);
	working_set = map_pages(set_pages * PAGE, huge);
	faults = faults_so_far();
	for (long page = 0; page < set_pages; page++)
		working_set[page * PAGE] = 1;
	/* The kernel falls back to small pages in silence. */
	if (huge && faults_so_far() - faults > set_pages * PAGE / HUGE_PAGE + 2)
		errx(1, "the kernel gave no huge pages: are transparent huge pages off?");
}

/*
 * The reads between two calls set their rate. Each is of the next page, in a line that spreads them
 * over the caches' sets even where the pages are contiguous.
 */
static void call_amid_reads(long count)
{
	static long page;

	while (count--) {
		syscall(SYS_getppid);
		for (long left = reads_per_call; left; left--) {
			page = page + 1 < set_pages ? page + 1 : 0;
			(void)*(volatile char *)(working_set + page * PAGE +
						 ((page + (page >> 6)) * CACHE_LINE & (PAGE - 1)));
		}
	}
}
WORKLOAD(working_set, "working-set", call_amid_reads, touch_working_set,
	 .arguments = " size reads huge ");
