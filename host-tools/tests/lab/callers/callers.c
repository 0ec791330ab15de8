// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * callers CPUID_ROUNDS PCI_ROUNDS NAPS: exits that only their process and callers tell apart.
 * In each round, an instruction is reached three times in one way and once in another.
 */
#include <cpuid.h>
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static void leaf(void)
{
	unsigned int a, b, c, d;

	__cpuid(0, a, b, c, d);
}

static void often(void)
{
	prctl(PR_SET_NAME, "major");
	leaf();
	leaf();
	leaf();
}

static void seldom(void)
{
	prctl(PR_SET_NAME, "minor");
	leaf();
}

/* Each makes one OUT and one IN, in pci_conf1_read(). */
static void read_config(int file)
{
	int word;

	if (pread(file, &word, sizeof(word), 0) != sizeof(word))
		err(1, "reading a device's configuration");
}

int main(int argc, char **argv)
{
	int sysfs = open("/sys/bus/pci/devices/0000:00:00.0/config", O_RDONLY);
	int proc = open("/proc/bus/pci/00/00.0", O_RDONLY);

	if (argc != 4)
		errx(2, "usage: callers CPUID_ROUNDS PCI_ROUNDS NAPS");
	for (long round = atol(argv[1]); round; round--) {
		often();
		seldom();
	}
	prctl(PR_SET_NAME, "reader");
	for (long round = atol(argv[2]); round; round--) {
		read_config(sysfs);
		read_config(sysfs);
		read_config(sysfs);
		read_config(proc);
	}
	prctl(PR_SET_NAME, "sleeper");
	for (long nap = atol(argv[3]); nap; nap--)
		usleep(100);
	return 0;
}
