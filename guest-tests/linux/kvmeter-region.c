// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * kvmeter-region [-c CPU] NAME COMMAND...: run a command on one CPU, inside a marked region.
 *
 * Only this process holds I/O permission. A process that has it takes a longer way out of every
 * system call, so the command is forked off before it is asked for.
 */
#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/io.h>
#include <sys/wait.h>
#include <unistd.h>

#include "marker.h"

#define FAILED 125
#define USAGE "usage: kvmeter-region [-c CPU] NAME COMMAND..."

static void pin(const char *text)
{
	char *end = "";
	long cpu = text ? strtol(text, &end, 10) : sched_getcpu();
	cpu_set_t set;

	if (*end || end == text || cpu < 0 || cpu >= CPU_SETSIZE)
		errx(FAILED, "'%s' is not the number of a CPU", text);
	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	if (sched_setaffinity(0, sizeof(set), &set))
		err(FAILED, "cannot run on CPU %ld", cpu);
}

static void run_when_told(int gate, char **command)
{
	char go;

	if (read(gate, &go, 1) != 1)
		_exit(FAILED);
	execvp(command[0], command);
	err(127, "%s", command[0]);
}

int main(int argc, char **argv)
{
	const char *cpu = NULL;
	int gate[2], option, status;
	pid_t child;

	while ((option = getopt(argc, argv, "+c:")) != -1) {
		if (option != 'c')
			errx(FAILED, USAGE);
		cpu = optarg;
	}
	if (argc - optind < 2)
		errx(FAILED, USAGE);
	pin(cpu);

	if (pipe2(gate, O_CLOEXEC) || (child = fork()) < 0)
		err(FAILED, "fork");
	if (!child) {
		close(gate[1]);
		run_when_told(gate[0], argv + optind + 1);
	}

	if (ioperm(MARKER_PORT, 1, 1))
		err(FAILED, "no access to the marker's port (run as root)");
	if (!marker_present())
		errx(FAILED, "this VM has no marker: start it with --regions, "
			     "or with -device x-kvmeter-marker");
	/* Ctrl-C is for the command. The region must still end. */
	signal(SIGINT, SIG_IGN);

	region_begin(argv[optind]);
	if (write(gate[1], "", 1) != 1 || waitpid(child, &status, 0) < 0)
		status = W_EXITCODE(FAILED, 0);
	region_end();
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
