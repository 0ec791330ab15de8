// SPDX-License-Identifier: GPL-2.0-or-later
/* A check of the kernel's fast path: a signal inside a system call must see every register. */
#include <err.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "workload.h"

static volatile long pattern, handled;

static void check_context(int number, siginfo_t *info, void *context)
{
	const greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;

	(void)number;
	(void)info;
	handled += saved[REG_RBX] == pattern && saved[REG_R12] == pattern + 1 &&
		   saved[REG_R13] == pattern + 2 && saved[REG_R14] == pattern + 3 &&
		   saved[REG_R15] == pattern + 4;
}

static void write_to_closed_pipe(long count)
{
	struct sigaction action = { .sa_sigaction = check_context, .sa_flags = SA_SIGINFO };
	int ends[2];

	if (sigaction(SIGPIPE, &action, NULL) || pipe(ends) || close(ends[0]))
		err(1, "pipe");
	handled = 0;
	for (long round = 1; round <= count; round++) {
		long first = pattern = round << 8, result = SYS_write;
		register long rbx __asm__("rbx") = first, r12 __asm__("r12") = first + 1;
		register long r13 __asm__("r13") = first + 2, r14 __asm__("r14") = first + 3;
		register long r15 __asm__("r15") = first + 4;

		__asm__ volatile("syscall"
				 : "+a"(result), "+r"(rbx), "+r"(r12), "+r"(r13), "+r"(r14), "+r"(r15)
				 : "D"((long)ends[1]), "S"(ends), "d"(1L)
				 : "rcx", "r11", "memory");
		if (handled != round || rbx + r12 + r13 + r14 + r15 != 5 * first + 10)
			errx(1, "a register was lost in round %ld", round);
	}
	close(ends[1]);
}
WORKLOAD(signals, "check-signals", write_to_closed_pipe);
