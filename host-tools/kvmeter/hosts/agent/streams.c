// SPDX-License-Identifier: GPL-2.0-or-later
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "streams.h"

#define WINDOW (512 * 1024)

static struct stream {
	uint32_t id; /* 0 while the entry is free */
	int source, sink;
	size_t credit, owed;
	struct buffer backlog;
	bool peer_ended;
} streams[MAX_STREAMS];

static struct stream *find(uint32_t id)
{
	for (int i = 0; i < MAX_STREAMS; i++)
		if (streams[i].id == id)
			return &streams[i];
	return NULL;
}

bool streams_have_room(int count)
{
	for (int i = 0; i < MAX_STREAMS && count; i++)
		count -= !streams[i].id;
	return !count;
}

void stream_open(uint32_t id, int source, int sink)
{
	*find(0) = (struct stream){ .id = id, .source = source, .sink = sink, .credit = WINDOW };
	fcntl(source, F_SETFL, O_NONBLOCK);
	fcntl(sink, F_SETFL, O_NONBLOCK);
}

void stream_handle(const struct frame *frame, const char *payload)
{
	struct stream *stream = find(frame->stream);
	int32_t credit;

	if (!stream)
		return;
	if (frame->kind == DATA) {
		buffer_append(&stream->backlog, payload, frame->length);
	} else if (frame->kind == END) {
		stream->peer_ended = true;
	} else if (frame->kind == CREDIT) {
		memcpy(&credit, payload, sizeof(credit));
		stream->credit += credit;
	}
}

static void close_sink(struct stream *stream)
{
	shutdown(stream->sink, SHUT_WR);
	close(stream->sink);
	stream->sink = -1;
}

static void deliver(struct stream *stream)
{
	if (stream->backlog.length) {
		ssize_t done = write(stream->sink, stream->backlog.bytes, stream->backlog.length);

		if (done < 0 && errno == EAGAIN)
			return;
		/* Nobody reads any more: drop the data, so that the writer does not stall. */
		if (done < 0)
			done = stream->backlog.length;
		buffer_consume(&stream->backlog, done);
		stream->owed += done;
	}
	if (stream->owed >= WINDOW / 2) {
		mailbox_queue_number(CREDIT, stream->id, stream->owed);
		stream->owed = 0;
	}
	if (stream->peer_ended && !stream->backlog.length && stream->sink >= 0)
		close_sink(stream);
}

static void collect(struct stream *stream)
{
	static char bytes[MAX_PAYLOAD];
	size_t wanted = stream->credit < sizeof(bytes) ? stream->credit : sizeof(bytes);
	ssize_t done = read(stream->source, bytes, wanted);

	if (done > 0) {
		mailbox_queue(DATA, stream->id, bytes, done);
		stream->credit -= done;
	} else if (!done || errno != EAGAIN) {
		mailbox_queue(END, stream->id, NULL, 0);
		close(stream->source);
		stream->source = -1;
	}
}

int streams_prepare_poll(struct pollfd *fds)
{
	int count = 0;

	for (int i = 0; i < MAX_STREAMS; i++) {
		struct stream *stream = &streams[i];
		int source = stream->id && stream->credit ? stream->source : -1;
		int sink = stream->id && stream->backlog.length ? stream->sink : -1;

		fds[2 * i] = (struct pollfd){ .fd = source, .events = POLLIN };
		fds[2 * i + 1] = (struct pollfd){ .fd = sink, .events = POLLOUT };
		if (stream->id)
			count = 2 * i + 2;
	}
	return count;
}

void streams_copy(const struct pollfd *fds, int count)
{
	for (int i = 0; i < MAX_STREAMS; i++) {
		struct stream *stream = &streams[i];

		if (!stream->id)
			continue;
		if (2 * i < count && fds[2 * i].revents)
			collect(stream);
		deliver(stream);
		if (stream->source < 0 && stream->sink < 0) {
			free(stream->backlog.bytes);
			*stream = (struct stream){};
		}
	}
}
