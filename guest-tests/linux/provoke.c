// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * provoke NAME COUNT: do COUNT times what makes a badly set-up VM slow. It starts when the host
 * says so, with `o /b 0xe0 1` in QEMU's monitor, so that an observer can be ready first.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

/* pc-testdev keeps what is written here. */
#define START_PORT 0xe0
#define PAGE 4096

/* An exit each time, if the clock source is a device. */
static void read_clock(long count)
{
	struct timespec now;

	while (count--)
		clock_gettime(CLOCK_MONOTONIC, &now);
}

static void nap(long count)
{
	/* Or the kernel would lengthen each by up to 50 us. */
	prctl(PR_SET_TIMERSLACK, 1);
	while (count--)
		usleep(100);
}

/* A child holds on to the pages, so that the next run gets ones that are new to the host too. */
static void touch_pages(long count)
{
	volatile char *memory = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE,
				     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	while (count--)
		memory[count * PAGE] = 1;
	if (!fork())
		pause();
}

static void wait_for_host(void)
{
	if (ioperm(START_PORT, 1, 1))
		err(1, "ioperm");
	outb(0, START_PORT);
	puts("provoke: ready");
	fflush(stdout);
	while (!inb(START_PORT))
		usleep(100000);
}

int main(int argc, char **argv)
{
	const char *name = argc == 3 ? argv[1] : "";
	void (*habit)(long count) = !strcmp(name, "clock") ? read_clock :
				    !strcmp(name, "naps")  ? nap :
				    !strcmp(name, "pages") ? touch_pages : NULL;

	if (!habit || atol(argv[2]) <= 0)
		errx(2, "usage: provoke clock|naps|pages COUNT");
	wait_for_host();
	habit(atol(argv[2]));
	puts("provoke: done");
	return 0;
}
