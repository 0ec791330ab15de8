// SPDX-License-Identifier: GPL-2.0-or-later
/* Each direction of a ring switch alone, from the stamps of a kernel with kvmeter.stamps=1. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "workload.h"

/* As in the kernel's kvmeter_stamps.S. */
#define MAGIC 0x6b766d74
#define ARMED 0x53544d01
#define KEPT 4096
#define PAGES_AT_ONCE 512

enum { ENTRY, EXIT, EMPTY, WINDOWS };
static int windows[WINDOWS][KEPT];
static long crossings;

#define STAMP(operand) "lfence; rdtsc; lfence; movl %%eax, %[" #operand "];"

/* The stamps are the low halves of the TSC. */
#define CROSS(instructions, address) do {						\
	register unsigned int entered __asm__("r12"), leaving __asm__("r13");		\
	register long state __asm__("r14") = ARMED, magic __asm__("r15") = MAGIC;	\
	unsigned int idle, before, after;						\
											\
	__asm__ volatile(STAMP(idle) STAMP(before) instructions ";" STAMP(after)	\
			 : [idle] "=&r"(idle), [before] "=&r"(before), [after] "=&r"(after), \
			   "=&r"(entered), "=&r"(leaving), "+r"(state), "+r"(magic)	\
			 : [page] "r"(address), [call] "i"(SYS_getppid)			\
			 : "rax", "rbx", "rcx", "rdx", "r11", "memory");		\
	keep(state, entered - before, after - leaving, before - idle);			\
} while (0)

static void keep(long state, int entry, int exit, int empty)
{
	long slot = crossings++ % KEPT;

	if (state)
		errx(1, "the kernel gave no stamps: boot it with kvmeter.stamps=1");
	windows[ENTRY][slot] = entry;
	windows[EXIT][slot] = exit;
	windows[EMPTY][slot] = empty;
}

static void touch_windows(void)
{
	memset(windows, 0, sizeof(windows));
}

static int compare(const void *a, const void *b)
{
	return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

static int median(int *values)
{
	long kept = crossings < KEPT ? crossings : KEPT;

	qsort(values, kept, sizeof(*values), compare);
	return values[kept / 2];
}

static void report(void)
{
	printf(", \"one_way\": {\"entry\": %d, \"exit\": %d, \"empty\": %d}",
	       median(windows[ENTRY]), median(windows[EXIT]), median(windows[EMPTY]));
}

static void cross_by_syscall(long count)
{
	while (count--)
		CROSS("movl %[call], %%eax; syscall", NULL);
}
WORKLOAD(syscall, "syscall-crossing", cross_by_syscall, touch_windows, report);

/* The same few pages come back each time, so that a host's own faults stay out of it. */
static void cross_by_fault(long count)
{
	while (count) {
		long pages = count < PAGES_AT_ONCE ? count : PAGES_AT_ONCE;
		char *start = map_pages(pages * PAGE, false);

		for (long page = 0; page < pages; page++)
			CROSS("movb $1, (%[page])", start + page * PAGE);
		munmap(start, pages * PAGE);
		count -= pages;
	}
}
WORKLOAD(fault, "fault-crossing", cross_by_fault, touch_windows, report);
