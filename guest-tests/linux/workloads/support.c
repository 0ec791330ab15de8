// SPDX-License-Identifier: GPL-2.0-or-later
/* What several workloads need of the system. */
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

/* In memory, so that a host's disk does not come into a comparison with a guest. */
char *temporary_name(void)
{
	return strdup(access("/dev/shm", W_OK) ? "/tmp/kvmeter-XXXXXX" : "/dev/shm/kvmeter-XXXXXX");
}

int temporary_file(void)
{
	char *name = temporary_name();
	int fd = mkstemp(name);

	if (fd < 0 || unlink(name))
		err(1, "%s", name);
	free(name);
	return fd;
}

char *map_pages(size_t bytes, bool huge)
{
	char *start;

	if (huge)
		bytes += -bytes % HUGE_PAGE;
	start = mmap(NULL, bytes + (huge ? HUGE_PAGE : 0), PROT_READ | PROT_WRITE,
		     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (start == MAP_FAILED)
		err(1, "cannot map %zu bytes", bytes);
	if (huge)
		start += -(unsigned long)start % HUGE_PAGE;
	/* A kernel without huge pages refuses both. */
	if (madvise(start, bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE) && huge)
		err(1, "no huge pages");
	return start;
}

pid_t must_fork(void)
{
	pid_t child = fork();

	if (child < 0)
		err(1, "fork");
	return child;
}

void must_succeed(pid_t child, const char *what)
{
	int status;

	if (waitpid(child, &status, 0) < 0)
		err(1, "waitpid");
	if (WIFSIGNALED(status))
		errx(1, "%s died of signal %d", what, WTERMSIG(status));
	if (status)
		errx(1, "%s exited with status %d", what, WEXITSTATUS(status));
}
