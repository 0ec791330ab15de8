// SPDX-License-Identifier: GPL-2.0-or-later
/* Starting processes: by fork, by exec, and through a shell. */
#include <err.h>
#include <fcntl.h>
#include <ftw.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

#define TEXT_LINES 362
#define MAX_JOBS 64
#define KEPT_OUTPUT 8192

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
static bool on_every_cpu;

static void leave_this_cpu(void)
{
	cpu_set_t set;

	memset(&set, 0xff, sizeof(set));
	if (sched_setaffinity(0, sizeof(set), &set))
		err(1, "cannot use every CPU");
}

/* A console costs an exit for each byte, so a job prints to a file or nowhere. Errors are seen. */
static pid_t start_job(int output)
{
	pid_t child = must_fork();

	if (child)
		return child;
	if (on_every_cpu)
		leave_this_cpu();
	if (output < 0)
		output = open("/dev/null", O_WRONLY | O_CLOEXEC);
	if (dup2(output, STDOUT_FILENO) >= 0)
		execlp("sh", "sh", "-c", script, NULL);
	warn("sh");
	_exit(127);
}

static void run_jobs(long count)
{
	pid_t children[MAX_JOBS];

	while (count--) {
		for (long job = 0; job < jobs; job++)
			children[job] = start_job(-1);
		for (long job = 0; job < jobs; job++)
			must_succeed(children[job], "the command");
	}
}

/* The end of what each run has printed, as the items of a JSON array. NULL if none is kept. */
static FILE *outputs;
static char *outputs_text;
static size_t outputs_size;
static unsigned long long warm_up_ticks;
static long rival_microseconds;

static void keep_output(int output)
{
	static unsigned char text[KEPT_OUTPUT];
	off_t skipped = lseek(output, 0, SEEK_END) - KEPT_OUTPUT;
	ssize_t length = pread(output, text, KEPT_OUTPUT, skipped > 0 ? skipped : 0), at = 0;

	/* A line that has lost its start could show a smaller number than was printed. */
	while (skipped > 0 && at < length && text[at] != '\n' && text[at] != '\r')
		at++;
	fputs(ftell(outputs) ? ",\"" : "\"", outputs);
	for (; at < length; at++) {
		if (text[at] < ' ' || text[at] == '"' || text[at] == '\\')
			fprintf(outputs, "\\u%04x", text[at]);
		else
			fputc(text[at], outputs);
	}
	fputc('"', outputs);
}

static void run_command(long count)
{
	while (count--) {
		int output = outputs ? temporary_file() : -1;

		must_succeed(start_job(output), "the command");
		if (outputs) {
			keep_output(output);
			close(output);
		}
	}
}

/* Given less of its CPU, a command takes longer, unless it runs for a fixed time. */
static void warm_up_beside_rival(long count)
{
	pid_t parent = getpid(), rival = must_fork();
	unsigned long long start;
	struct rusage usage;

	if (!rival) {
		if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
			_exit(1);
		for (;;)
			;
	}
	start = fenced_tsc();
	run_command(count);
	warm_up_ticks = fenced_tsc() - start;
	if (kill(rival, SIGKILL) || wait4(rival, NULL, 0, &usage) < 0)
		err(1, "cannot stop the rival");
	rival_microseconds = (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000000 +
			     usage.ru_utime.tv_usec + usage.ru_stime.tv_usec;
	/* Only now, or the command would have escaped its rival. */
	on_every_cpu = number_argument("every_cpu", 0, 0);
}

static void take_command(void)
{
	script = text_argument("run");
	if (!script)
		errx(2, "command needs run=COMMAND");
	if (number_argument("keep_output", 0, 0) &&
	    !(outputs = open_memstream(&outputs_text, &outputs_size)))
		err(1, "cannot keep the output");
}

static void report_command(void)
{
	printf(", \"warm_up_ticks\": %llu, \"rival_microseconds\": %ld", warm_up_ticks,
	       rival_microseconds);
	if (outputs && !fclose(outputs))
		printf(", \"outputs\": [%s]", outputs_text);
}
WORKLOAD(command, "command", run_command, take_command, report_command,
	 .arguments = " run keep_output every_cpu ", .warm_up = warm_up_beside_rival);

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
