// SPDX-License-Identifier: GPL-2.0-or-later
/* Workloads for testing KVM and the marker, not for measuring. */
#include <err.h>
#include <stdlib.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "marker.h"
#include "workload.h"

/* Each unmapping of one page is an INVLPG and, under PTI, an INVPCID of the user's PCID. */
static void map_and_unmap(long count)
{
	while (count--) {
		volatile long *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE,
					   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (page == MAP_FAILED)
			err(1, "mmap");
		/* A stale translation would show the last round's page. */
		if (*page)
			errx(1, "a new page holds %ld", *page);
		*page = count + 1;
		munmap((void *)page, PAGE);
	}
}
WORKLOAD(unmap, "unmap", map_and_unmap);

/* Two address spaces keep different values at the same addresses, across switches and faults. */
static void check_memory(long count)
{
	enum { PAGES = 4, WORDS = PAGE / sizeof(long) };
	static volatile long memory[PAGES][WORDS];

	for (long round = 1; round <= count; round++) {
		pid_t child = must_fork();
		long mine = child ? round : -round;
		int status;

		for (int page = 0; page < PAGES; page++)
			memory[page][round % WORDS] = mine;
		map_and_unmap(PAGES);
		syscall(SYS_sched_yield);
		if (child && (waitpid(child, &status, 0) < 0 || status))
			errx(1, "the child failed in round %ld", round);
		for (int page = 0; page < PAGES; page++)
			if (memory[page][round % WORDS] != mine)
				errx(1, "memory is corrupt in round %ld", round);
		if (!child)
			_exit(0);
	}
}
WORKLOAD(check, "check-memory", check_memory);

/* Dies of SIGSEGV, unless the process has been given I/O permission. */
static void access_port(long count)
{
	while (count--)
		marker_present();
}
WORKLOAD(port, "port-access", access_port);

/* Beginnings, ends and names in no order at all. */
static void flood_markers(long count)
{
	if (ioperm(MARKER_PORT, 1, 1))
		err(1, "ioperm");
	if (!marker_present())
		errx(1, "there is no marker at that port");
	while (count--)
		marker_write(rand() % 2 ? MARKER_BEGIN + rand() % 2 : rand());
}
WORKLOAD(markers, "markers", flood_markers);
