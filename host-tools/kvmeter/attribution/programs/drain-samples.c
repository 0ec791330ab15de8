// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * drain-samples PID FIFO: sample the vCPUs of a process, and copy the samples to the output.
 * Each line that comes through FIFO is new settings for KVM, and is echoed to the error output
 * once it is in effect. An empty line ends the sampling. This is sample_readers.py's
 * local_reader() for a host that has no Python.
 */
#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define INTERVAL_MS	10

static char buffer[1 << 20];

static void drain(int vcpu)
{
	ssize_t size = read(vcpu, buffer, sizeof(buffer));

	if (size < 0 || fwrite(buffer, 1, size, stdout) != (size_t)size || fflush(stdout))
		err(1, "copying samples");
}

int main(int argc, char **argv)
{
	struct pollfd control = { .events = POLLIN };
	ssize_t length = 0;
	char line[96];
	glob_t files;
	int *vcpus;

	if (argc != 3)
		errx(2, "usage: drain-samples PID FIFO");
	snprintf(line, sizeof(line), "/sys/kernel/debug/kvm/%s-*/vcpu*/kvmeter_samples", argv[1]);
	if (glob(line, 0, NULL, &files))
		errx(1, "that takes root, debugfs and this release of the patched KVM");
	control.fd = open(argv[2], O_RDWR);
	vcpus = calloc(files.gl_pathc, sizeof(*vcpus));
	if (control.fd < 0 || !vcpus)
		err(1, "%s", argv[2]);
	for (size_t i = 0; i < files.gl_pathc; i++)
		if ((vcpus[i] = open(files.gl_pathv[i], O_RDWR)) < 0)
			err(1, "%s", files.gl_pathv[i]);
	fputs("ready\n", stderr);

	while (length != 1) {
		length = poll(&control, 1, INTERVAL_MS) > 0 ? read(control.fd, line, sizeof(line)) : 0;
		for (size_t i = 0; i < files.gl_pathc; i++) {
			drain(vcpus[i]);
			if (length > 1 && write(vcpus[i], line, length) < 0)
				err(1, "%s", files.gl_pathv[i]);
		}
		if (length > 1)
			fwrite(line, 1, length, stderr);
	}
	return 0;
}
