/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The lab's end of the mailbox. ../mailbox.py describes the protocol. */
#ifndef MAILBOX_H
#define MAILBOX_H

#include <stddef.h>
#include <stdint.h>

#define MAX_PAYLOAD (128 * 1024)

enum kind { HELLO, SPAWN, CONNECT, RESULT, DATA, END, CREDIT, KILL };

struct frame {
	uint32_t kind, stream, length;
} __attribute__((packed));

typedef void frame_handler(const struct frame *frame, const char *payload);

void mailbox_open(const char *disk, const char *doorbell);
int mailbox_doorbell(void);
/* Call when the doorbell is readable. */
void mailbox_answer(frame_handler *handle);
void mailbox_queue(enum kind kind, uint32_t stream, const void *payload, size_t length);
void mailbox_queue_number(enum kind kind, uint32_t stream, int32_t number);
void mailbox_flush(void);

/* A queue of bytes. */
struct buffer {
	char *bytes;
	size_t length;
};

void buffer_append(struct buffer *buffer, const void *bytes, size_t length);
void buffer_consume(struct buffer *buffer, size_t length);

#endif
