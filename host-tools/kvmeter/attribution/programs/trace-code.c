// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * trace-code OBJECT PID: run bpf_program/code.c for a process, on a host that has no Python.
 *
 * It prints its own process id once it is counting. On SIGUSR1 it prints the entries of the
 * program's tables, each as a key and a value, and ends.
 */
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* These are declared here so that the build needs no headers of libbpf's. */
void *bpf_object__open(const char *path);
int bpf_object__load(void *object);
void *bpf_object__next_program(void *object, void *previous);
void *bpf_program__attach(void *program);
int bpf_object__find_map_fd_by_name(void *object, const char *name);
int bpf_map_update_elem(int map, const void *key, const void *value, unsigned long flags);
int bpf_map_lookup_elem(int map, const void *key, void *value);
int bpf_map_get_next_key(int map, const void *key, void *next);
void *libbpf_set_print(void *print);

static void watch(void *object, unsigned int process)
{
	unsigned int first = 0;

	if (bpf_map_update_elem(bpf_object__find_map_fd_by_name(object, "watched"),
				&first, &process, 0))
		err(1, "cannot tell the BPF program its process");
}

static void print_table(void *object, const char *name)
{
	int map = bpf_object__find_map_fd_by_name(object, name);
	struct { char key[16], value[16]; } entry;

	for (void *last = NULL; !bpf_map_get_next_key(map, last, entry.key); last = entry.key)
		if (!bpf_map_lookup_elem(map, entry.key, entry.value))
			fwrite(&entry, sizeof(entry), 1, stdout);
}

int main(int argc, char **argv)
{
	void *object, *program = NULL;
	sigset_t end;
	int signal;

	if (argc != 3)
		errx(2, "usage: trace-code OBJECT PID");
	sigemptyset(&end);
	sigaddset(&end, SIGUSR1);
	sigprocmask(SIG_BLOCK, &end, NULL);

	libbpf_set_print(NULL);
	object = bpf_object__open(argv[1]);
	if (!object || bpf_object__load(object))
		err(1, "cannot load the BPF program");
	while ((program = bpf_object__next_program(object, program)))
		if (!bpf_program__attach(program))
			err(1, "cannot attach to KVM's tracepoints");
	watch(object, atoi(argv[2]));
	printf("%d\n", getpid());
	fflush(stdout);

	sigwait(&end, &signal);
	watch(object, 0);
	print_table(object, "first_sites");
	print_table(object, "later_sites");
	print_table(object, "totals");
	return fclose(stdout) ? 1 : 0;
}
