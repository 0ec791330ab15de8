// SPDX-License-Identifier: GPL-2.0-or-later
/* workload NAME COUNT: do COUNT operations of one kind, and say so. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "marker.h"

#define PAGE 4096

static void call_getppid(long count)
{
	while (count--)
		syscall(SYS_getppid);
}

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

/* Two address spaces keep different values at the same addresses, across switches and faults. */
static void check_memory(long count)
{
	enum { PAGES = 4, WORDS = PAGE / sizeof(long) };
	static volatile long memory[PAGES][WORDS];

	for (long round = 1; round <= count; round++) {
		pid_t child = fork();
		long mine = child ? round : -round;
		int status;

		if (child < 0)
			err(1, "fork");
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

/* Dies of SIGSEGV, unless the process has been given I/O permission. */
static void access_port(long count)
{
	while (count--)
		marker_present();
}

/* Beginnings, ends and names in no order at all. */
static void flood_markers(long count)
{
	if (ioperm(MARKER_PORT, 1, 1))
		err(1, "ioperm");
	while (count--)
		marker_write(rand() % 2 ? MARKER_BEGIN + rand() % 2 : rand());
}

static const struct {
	const char *name;
	void (*run)(long count);
} workloads[] = {
	{ "getppid", call_getppid },
	{ "unmap", map_and_unmap },
	{ "check-memory", check_memory },
	{ "port-access", access_port },
	{ "markers", flood_markers },
};

int main(int argc, char **argv)
{
	char *end = NULL;
	long count = argc == 3 ? strtol(argv[2], &end, 10) : -1;

	if (count < 0 || *end || end == argv[2])
		errx(2, "usage: workload NAME COUNT");
	for (size_t i = 0; i < sizeof(workloads) / sizeof(*workloads); i++) {
		if (!strcmp(argv[1], workloads[i].name)) {
			workloads[i].run(count);
			printf("%s: %ld operations\n", argv[1], count);
			return 0;
		}
	}
	errx(2, "there is no workload '%s'", argv[1]);
}
