// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * read-memory PID ADDRESS SIZE [PREFIX]: print that part of a process's memory, or with PREFIX
 * the addresses of the resident pages in it that start so. It is memory.py's LocalMemory for a
 * host that has no Python.
 */
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PAGE		4096
#define MOST_FOUND	64

static int open_of(const char *process, const char *name)
{
	char path[64];
	int file;

	snprintf(path, sizeof(path), "/proc/%s/%s", process, name);
	file = open(path, O_RDONLY);
	if (file < 0)
		err(1, "%s", path);
	return file;
}

static void search(const char *process, int memory, uint64_t at, uint64_t end, const char *prefix)
{
	int pagemap = open_of(process, "pagemap"), found = 0;
	ssize_t length = strnlen(prefix, PAGE);
	char start[PAGE];
	uint64_t flags;

	for (; at < end && found < MOST_FOUND; at += PAGE) {
		if (pread(pagemap, &flags, 8, at / PAGE * 8) != 8 || !(flags >> 63))
			continue;
		if (pread(memory, start, length, at) == length && !memcmp(start, prefix, length)) {
			printf("%lu\n", at);
			found++;
		}
	}
}

int main(int argc, char **argv)
{
	uint64_t address, size;
	char *content;
	int memory;

	if (argc != 4 && argc != 5)
		errx(2, "usage: read-memory PID ADDRESS SIZE [PREFIX]");
	memory = open_of(argv[1], "mem");
	address = strtoul(argv[2], NULL, 0);
	size = strtoul(argv[3], NULL, 0);
	if (argc == 5) {
		search(argv[1], memory, address, address + size, argv[4]);
	} else {
		content = malloc(size);
		if (!content || pread(memory, content, size, address) != (ssize_t)size)
			err(1, "cannot read %lu bytes at %#lx", size, address);
		fwrite(content, size, 1, stdout);
	}
	return fclose(stdout) ? 1 : 0;
}
