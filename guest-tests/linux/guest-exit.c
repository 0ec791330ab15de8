// SPDX-License-Identifier: GPL-2.0-or-later
/* guest-exit CODE: stop the VM through isa-debug-exit. */
#include <err.h>
#include <stdlib.h>
#include <sys/io.h>
#include <termios.h>
#include <unistd.h>

#define EXIT_PORT 0xf4
/* QEMU's own status is twice this plus one, in eight bits. */
#define HIGHEST_CODE 127

int main(int argc, char **argv)
{
	int code = argc > 1 ? atoi(argv[1]) : 0;

	if (ioperm(EXIT_PORT, 1, 1))
		err(1, "ioperm");
	tcdrain(STDOUT_FILENO);
	outb(code < 0 || code > HIGHEST_CODE ? HIGHEST_CODE : code, EXIT_PORT);
	for (;;)
		pause();
}
