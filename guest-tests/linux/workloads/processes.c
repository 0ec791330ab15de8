// SPDX-License-Identifier: GPL-2.0-or-later
/* Starting processes: by fork, by exec, and through a shell. */
#include <err.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "workload.h"

#define TEXT_LINES 362
#define MAX_JOBS 64

static void fork_and_wait(long count)
{
	while (count--) {
		pid_t child = must_fork();

		if (!child)
			_exit(0);
		must_succeed(child, "the child");
	}
}
WORKLOAD(spawn, "spawn", fork_and_wait);

/* The count travels in the arguments. */
static void replace_self(long left)
{
	char next[24];

	if (!left)
		_exit(0);
	snprintf(next, sizeof(next), "%ld", left - 1);
	execl("/proc/self/exe", "workload", "execl-chain", next, NULL);
	err(1, "execl");
}
WORKLOAD(chain, "execl-chain", replace_self);

static void start_chain(long count)
{
	pid_t child = must_fork();

	if (!child)
		replace_self(count);
	must_succeed(child, "the chain of execs");
}
WORKLOAD(execl, "execl", start_chain);

static const char *script;
static long jobs = 1;

/* What a job prints would cost an exit for each byte. Its errors are still seen. */
static pid_t start_job(void)
{
	pid_t child = must_fork();

	if (child)
		return child;
	if (dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO) >= 0)
		execlp("sh", "sh", "-c", script, NULL);
	warn("sh");
	_exit(127);
}

static void run_jobs(long count)
{
	pid_t children[MAX_JOBS];

	while (count--) {
		for (long job = 0; job < jobs; job++)
			children[job] = start_job();
		for (long job = 0; job < jobs; job++)
			must_succeed(children[job], "the command");
	}
}

static void take_command(void)
{
	script = text_argument("run");
	if (!script)
		errx(2, "command needs run=COMMAND");
}
WORKLOAD(command, "command", run_jobs, take_command, .arguments = " run ");

static char *directory;

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	(void)status;
	(void)kind;
	(void)place;
	return remove(path);
}

static void remove_directory(void)
{
	if (nftw(directory, remove_entry, 2, FTW_DEPTH | FTW_PHYS))
		warn("%s", directory);
}

/* Some text, and a job that works it through four files. */
static void prepare_text_job(void)
{
	FILE *text;

	jobs = number_argument("jobs", 1, 1);
	if (jobs > MAX_JOBS)
		errx(2, "jobs is more than %d", MAX_JOBS);
	directory = temporary_name();
	if (!mkdtemp(directory) || chdir(directory) || !(text = fopen("text", "w")))
		err(1, "%s", directory);
	atexit(remove_directory);
	for (unsigned int line = 0; line < TEXT_LINES; line++)
		fprintf(text, "%08x %s line\n", line * 2654435761U, line % 3 ? "the plain" : "an odd");
	fclose(text);
	script = "set -e; sort text >$$.a; od $$.a | sort -n >$$.b;"
		 "grep the $$.a | tee $$.c | wc >$$.d; test -s $$.b; test -s $$.c; rm $$.?";
}
WORKLOAD(shell, "shell", run_jobs, prepare_text_job, .arguments = " jobs ");
