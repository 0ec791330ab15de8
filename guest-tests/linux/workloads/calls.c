// SPDX-License-Identifier: GPL-2.0-or-later
/* System calls that never block, an exit to QEMU, and a control that enters nothing. */
#include <err.h>
#include <poll.h>
#include <sys/io.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "workload.h"

#define POST_CODE_PORT 0x80
#define POLLED_FILES 128

static int files[POLLED_FILES];

static void call_getppid(long count)
{
	while (count--)
		syscall(SYS_getppid);
}
WORKLOAD(getppid, "getppid", call_getppid);

static void open_one_file(void)
{
	files[0] = temporary_file();
}

static void open_all_files(void)
{
	for (int i = 0; i < POLLED_FILES; i++)
		files[i] = temporary_file();
}

/* Five calls, made directly, so that no library can answer one from a cache. */
static void call_mix(long count)
{
	while (count--) {
		syscall(SYS_close, syscall(SYS_dup, files[0]));
		syscall(SYS_getpid);
		syscall(SYS_getuid);
		syscall(SYS_umask, 022);
	}
}
WORKLOAD(mix, "syscall-mix", call_mix, open_one_file);

static void poll_files(long count, int width)
{
	struct pollfd asked[POLLED_FILES];

	while (count--) {
		for (int i = 0; i < width; i++)
			asked[i] = (struct pollfd){ .fd = files[i], .events = POLLOUT };
		if (syscall(SYS_poll, asked, width, 0) != width)
			err(1, "poll");
	}
}

static void poll_one(long count)
{
	poll_files(count, 1);
}
WORKLOAD(poll1, "poll1", poll_one, open_one_file);

/* Too many for the kernel's stack, so it allocates, and copies twice. */
static void poll_many(long count)
{
	poll_files(count, POLLED_FILES);
}
WORKLOAD(poll2, "poll2", poll_many, open_all_files);

static void allow_port(void)
{
	if (!in_marked_guest)
		errx(1, "port-exit runs only in a guest, with --region");
	if (ioperm(POST_CODE_PORT, 1, 1))
		err(1, "ioperm");
}

static void exit_to_qemu(long count)
{
	while (count--)
		outb(0, POST_CODE_PORT);
}
WORKLOAD(port_exit, "port-exit", exit_to_qemu, allow_port);

/* One operation is a thousand dependent multiplications. */
static void compute(long count)
{
	unsigned long state = 1;

	for (long step = 0; step < 1000 * count; step++) {
		state = state * 6364136223846793005UL + 1;
		__asm__ volatile("" : "+r"(state));
	}
}
WORKLOAD(compute, "compute", compute);
