// SPDX-License-Identifier: GPL-2.0-or-later
/* NAME ROUNDS: storms of exits in a guest's user program. tests/planted.py lists them. */
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/io.h>
#include <sys/mman.h>

#define PORT		0xe4
#define HPET		0xfed00000
#define JOIN(a, b)	a##_##b
#define OWN(name, what)	JOIN(name, what)

static __attribute__((noipa)) void OWN(NAME, cpuid)(void)
{
	for (int i = 0; i < 6 * TIMES; i++) {
		unsigned int leaf = 0;

		asm volatile("cpuid" : "+a"(leaf) : : "ebx", "ecx", "edx");
	}
}

static __attribute__((noipa)) void OWN(NAME, port)(void)
{
	for (int i = 0; i < TIMES; i++)
		inb(PORT);
}

static __attribute__((noipa)) void OWN(NAME, mmio)(volatile unsigned int *hpet)
{
	for (int i = 0; i < TIMES; i++)
		*hpet;
}

int main(int argc, char **argv)
{
	void *hpet = mmap(NULL, 4096, PROT_READ, MAP_SHARED, open("/dev/mem", O_RDONLY), HPET);

	if (argc != 2 || hpet == MAP_FAILED || ioperm(PORT, 1, 1))
		err(1, "cannot reach the devices");
	for (long rounds = atol(argv[1]); rounds; rounds--) {
		OWN(NAME, cpuid)();
		OWN(NAME, port)();
		OWN(NAME, mmio)(hpet);
	}
	return 0;
}
