// SPDX-License-Identifier: GPL-2.0-or-later
/* The lab's init: start programs and connect to sockets for the kvmeter outside. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "streams.h"
#include "terminal.h"

static struct child {
	uint32_t stream;
	pid_t pid; /* 0 while the entry is free */
} children[MAX_STREAMS];

static struct child *child_with_pid(pid_t pid)
{
	for (int i = 0; i < MAX_STREAMS; i++)
		if (children[i].pid == pid)
			return &children[i];
	return NULL;
}

/* @words holds the directory and then the arguments, each ending in a NUL. */
static void become(const char *words, size_t length)
{
	const char **argv = calloc(length, sizeof(*argv));
	sigset_t none;
	int count = 0;

	for (const char *word = words; word < words + length; word += strlen(word) + 1)
		argv[count++] = word;
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	signal(SIGPIPE, SIG_DFL);
	setsid();
	if (!chdir(argv[0]))
		execvp(argv[1], (char **)argv + 1);
	fprintf(stderr, "cannot run %s: %s\n", argv[1], strerror(errno));
	_exit(127);
}

/* Stream @id is the child's input and output, and the next one its error output. */
static void spawn(uint32_t id, const char *words, size_t length)
{
	struct child *child = child_with_pid(0);
	int input[2], output[2], errors[2];

	if (!child || !streams_have_room(2))
		errx(1, "too many streams");
	if (pipe2(input, O_CLOEXEC) || pipe2(output, O_CLOEXEC) || pipe2(errors, O_CLOEXEC))
		err(1, "pipe");
	*child = (struct child){ id, fork() };
	if (child->pid < 0)
		err(1, "fork");
	if (!child->pid) {
		dup2(input[0], 0);
		dup2(output[1], 1);
		dup2(errors[1], 2);
		become(words, length);
	}
	close(input[0]);
	close(output[1]);
	close(errors[1]);
	stream_open(id, output[0], input[1]);
	stream_open(id + 1, errors[0], -1);
}

static void connect_to(uint32_t id, const char *path, size_t length)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	int error = 0;

	snprintf(address.sun_path, sizeof(address.sun_path), "%.*s", (int)length, path);
	/* Keep some back, so that a crowd of clients cannot lock kvmeter out. */
	if (!streams_have_room(MAX_STREAMS / 4))
		error = EAGAIN;
	else if (connect(fd, (struct sockaddr *)&address, sizeof(address)))
		error = errno;

	if (error) {
		close(fd);
		/* The other end asks again for a socket that is only busy. */
		if (error != EAGAIN)
			mailbox_queue(END, id, NULL, 0);
	} else {
		stream_open(id, fd, fcntl(fd, F_DUPFD_CLOEXEC, 0));
	}
	mailbox_queue_number(RESULT, id, error);
}

static void kill_child(uint32_t id)
{
	for (int i = 0; i < MAX_STREAMS; i++) {
		if (children[i].pid && children[i].stream == id) {
			kill(-children[i].pid, SIGKILL);
			/* It may not have made its group yet. */
			kill(children[i].pid, SIGKILL);
		}
	}
}

static void handle(const struct frame *frame, const char *payload)
{
	if (frame->kind == SPAWN)
		spawn(frame->stream, payload, frame->length);
	else if (frame->kind == CONNECT)
		connect_to(frame->stream, payload, frame->length);
	else if (frame->kind == KILL)
		kill_child(frame->stream);
	else
		stream_handle(frame, payload);
}

static void reap(int signals)
{
	struct signalfd_siginfo info;
	int status;
	pid_t pid;

	if (read(signals, &info, sizeof(info)) < 0)
		err(1, "signalfd");
	while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
		struct child *child = child_with_pid(pid);

		if (!child)
			continue;
		/* What it left behind would hold its output open. */
		kill(-pid, SIGKILL);
		mailbox_queue_number(RESULT, child->stream,
				     WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status));
		child->pid = 0;
	}
}

int main(int argc, char **argv)
{
	struct pollfd fds[2 + 2 * MAX_STREAMS];
	sigset_t exits;

	if (argc > 4 && !strcmp(argv[1], "--terminal"))
		return run_on_terminal(atoi(argv[2]), atoi(argv[3]), argv + 4);
	if (argc != 3)
		errx(2, "usage: agent DISK DOORBELL | agent --terminal ROWS COLUMNS COMMAND...");
	mailbox_open(argv[1], argv[2]);
	signal(SIGPIPE, SIG_IGN);
	sigemptyset(&exits);
	sigaddset(&exits, SIGCHLD);
	sigprocmask(SIG_BLOCK, &exits, NULL);
	fds[0] = (struct pollfd){ .fd = mailbox_doorbell(), .events = POLLIN };
	fds[1] = (struct pollfd){ .fd = signalfd(-1, &exits, SFD_CLOEXEC), .events = POLLIN };

	mailbox_queue(HELLO, 0, NULL, 0);
	for (;;) {
		int count = streams_prepare_poll(fds + 2);

		mailbox_flush();
		if (poll(fds, 2 + count, -1) < 0)
			continue;
		if (fds[0].revents)
			mailbox_answer(handle);
		if (fds[1].revents)
			reap(fds[1].fd);
		streams_copy(fds + 2, count);
	}
}
