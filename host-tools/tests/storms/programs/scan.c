// SPDX-License-Identifier: GPL-2.0-or-later
/* scan SITES EXITS: make a CPUID exit at each of many addresses, and then many at one address. */
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static const char cpuid_of_leaf_0[] = { 0x31, 0xc0, 0x0f, 0xa2 };

static __attribute__((noipa)) void late_storm(long exits)
{
	while (exits--)
		asm volatile("xor %%eax, %%eax; cpuid" : : : "eax", "ebx", "ecx", "edx");
}

int main(int argc, char **argv)
{
	long size = argc == 3 ? atol(argv[1]) * sizeof(cpuid_of_leaf_0) : 0;
	char *code = mmap(NULL, size + 1, PROT_READ | PROT_WRITE | PROT_EXEC,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (!size || code == MAP_FAILED)
		errx(2, "usage: scan SITES EXITS");
	for (long at = 0; at < size; at += sizeof(cpuid_of_leaf_0))
		memcpy(code + at, cpuid_of_leaf_0, sizeof(cpuid_of_leaf_0));
	code[size] = 0xc3; /* RET */
	asm volatile("call *%0" : : "r"(code) : "eax", "ebx", "ecx", "edx", "memory");
	late_storm(atol(argv[2]));
	return 0;
}
