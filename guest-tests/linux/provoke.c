// SPDX-License-Identifier: GPL-2.0-or-later
/* provoke NAME: keep up a habit that makes a badly set-up VM slow, until killed. */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>

/* An exit each time, if the clock source is a device. */
static void read_clock(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
}

static void nap(void)
{
	const struct timespec length = { .tv_nsec = 60000 };

	nanosleep(&length, NULL);
}

/* The memory is kept, so each page is new to the host too. Rests once it has taken 128 MiB. */
static void touch_memory(void)
{
	enum { PAGE = 4096, STEP = 1 << 20, STEPS = 128 };
	static int steps;
	volatile char *memory;

	if (steps++ == STEPS) {
		puts("touched");
		fflush(stdout);
		for (;;)
			nanosleep(&(struct timespec){ .tv_sec = 1000 }, NULL);
	}
	memory = mmap(NULL, STEP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		err(1, "mmap");
	for (int offset = 0; offset < STEP; offset += PAGE)
		memory[offset] = 1;
}

static const struct {
	const char *name;
	void (*step)(void);
} habits[] = {
	{ "clock", read_clock },
	{ "naps", nap },
	{ "memory", touch_memory },
};

int main(int argc, char **argv)
{
	/* Or the kernel would round each nap up by 50 us. */
	prctl(PR_SET_TIMERSLACK, 1);
	for (size_t i = 0; argc == 2 && i < sizeof(habits) / sizeof(*habits); i++) {
		if (!strcmp(argv[1], habits[i].name)) {
			puts("provoking");
			fflush(stdout);
			for (;;)
				habits[i].step();
		}
	}
	errx(2, "usage: provoke clock|naps|memory");
}
