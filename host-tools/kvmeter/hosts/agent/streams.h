/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Copy between the lab's file descriptors and numbered streams of the mailbox. */
#ifndef STREAMS_H
#define STREAMS_H

#include <poll.h>
#include <stdbool.h>

#include "mailbox.h"

#define MAX_STREAMS 256

bool streams_have_room(int count);
/* Takes both descriptors. Either may be -1. */
void stream_open(uint32_t id, int source, int sink);
void stream_handle(const struct frame *frame, const char *payload);

/* Both take an array of 2 * MAX_STREAMS. The first returns how much of it is in use. */
int streams_prepare_poll(struct pollfd *fds);
void streams_copy(const struct pollfd *fds, int count);

#endif
