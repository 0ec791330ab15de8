// SPDX-License-Identifier: GPL-2.0-or-later
/* Give a program a terminal, whose keyboard and screen are our standard input and output. */
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "terminal.h"

static ssize_t show(int terminal)
{
	char bytes[4096];
	ssize_t length = read(terminal, bytes, sizeof(bytes));

	/* Standard output is a pipe that blocks, so it takes all. */
	if (length > 0 && write(1, bytes, length) < 0)
		err(1, "write");
	return length;
}

/* Returns when @exits is readable. A background job may keep the terminal open for longer. */
static void relay(int terminal, int exits)
{
	char typed[4096];
	ssize_t length = 0, done = 0;

	for (;;) {
		/* Never block on a program that is not reading, or its output would stall too. */
		struct pollfd fds[] = {
			{ .fd = done < length ? -1 : 0, .events = POLLIN },
			{ .fd = terminal, .events = done < length ? POLLIN | POLLOUT : POLLIN },
			{ .fd = exits, .events = POLLIN },
		};

		if (poll(fds, 3, -1) < 0)
			continue;
		if (fds[2].revents)
			return;
		if (fds[0].revents) {
			done = 0;
			length = read(0, typed, sizeof(typed));
			/* The keyboard is gone. Closing the terminal hangs the program up. */
			if (length <= 0)
				exit(128 + SIGHUP);
		}
		if (fds[1].revents & POLLOUT) {
			ssize_t taken = write(terminal, typed + done, length - done);

			done += taken > 0 ? taken : 0;
		}
		if (fds[1].revents & POLLIN)
			show(terminal);
	}
}

int run_on_terminal(int rows, int columns, char **argv)
{
	struct winsize size = { .ws_row = rows, .ws_col = columns };
	struct sigaction only_exits = { .sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP };
	int terminal, status;
	sigset_t exits;
	pid_t pid;

	sigaction(SIGCHLD, &only_exits, NULL);
	sigemptyset(&exits);
	sigaddset(&exits, SIGCHLD);
	sigprocmask(SIG_BLOCK, &exits, NULL);
	pid = forkpty(&terminal, NULL, NULL, &size);
	if (pid < 0)
		err(1, "forkpty");
	if (!pid) {
		sigprocmask(SIG_UNBLOCK, &exits, NULL);
		execvp(argv[0], argv);
		err(127, "cannot run %s", argv[0]);
	}
	fcntl(terminal, F_SETFL, O_NONBLOCK);
	relay(terminal, signalfd(-1, &exits, 0));
	/* What the program wrote last may be waiting still, but a job of its may write for ever. */
	for (int i = 0; i < 64 && show(terminal) > 0; i++)
		;
	waitpid(pid, &status, 0);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
