// SPDX-License-Identifier: GPL-2.0-or-later
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "mailbox.h"

#define SLOT (256 * 1024)
#define INBOX 0
#define OUTBOX SLOT
#define BLOCK 4096
#define WHOLE_BLOCKS(bytes) (((bytes) + BLOCK - 1) / BLOCK * BLOCK)

static struct {
	uint32_t length;
	char bytes[SLOT - sizeof(uint32_t)];
} slot __attribute__((aligned(BLOCK)));

static int disk, doorbell;
static struct buffer received, queued;
static bool outbox_full;

void buffer_append(struct buffer *buffer, const void *bytes, size_t length)
{
	if (!length)
		return;
	buffer->bytes = realloc(buffer->bytes, buffer->length + length);
	if (!buffer->bytes)
		err(1, "buffer");
	memcpy(buffer->bytes + buffer->length, bytes, length);
	buffer->length += length;
}

void buffer_consume(struct buffer *buffer, size_t length)
{
	buffer->length -= length;
	memmove(buffer->bytes, buffer->bytes + length, buffer->length);
}

void mailbox_open(const char *disk_path, const char *doorbell_path)
{
	struct termios mode;

	/* Past the page cache, as the other side writes behind its back. */
	disk = open(disk_path, O_RDWR | O_DIRECT | O_CLOEXEC);
	if (disk < 0)
		err(1, "%s", disk_path);
	doorbell = open(doorbell_path, O_RDWR | O_NOCTTY | O_CLOEXEC);
	if (doorbell < 0 || tcgetattr(doorbell, &mode))
		err(1, "%s", doorbell_path);
	cfmakeraw(&mode);
	cfsetspeed(&mode, B115200);
	mode.c_cflag |= CLOCAL;
	tcsetattr(doorbell, TCSANOW, &mode);
}

int mailbox_doorbell(void)
{
	return doorbell;
}

static void ring(char bell)
{
	if (write(doorbell, &bell, 1) != 1)
		err(1, "doorbell");
}

static void read_inbox(void)
{
	ssize_t rest;

	if (pread(disk, &slot, BLOCK, INBOX) != BLOCK || slot.length > sizeof(slot.bytes))
		err(1, "inbox");
	rest = WHOLE_BLOCKS(sizeof(slot.length) + slot.length) - BLOCK;
	if (rest && pread(disk, (char *)&slot + BLOCK, rest, INBOX + BLOCK) != rest)
		err(1, "inbox");
	buffer_append(&received, slot.bytes, slot.length);
	ring('A');
}

void mailbox_answer(frame_handler *handle)
{
	char bell;

	if (read(doorbell, &bell, 1) != 1)
		err(1, "doorbell");
	if (bell == 'A')
		outbox_full = false;
	if (bell == 'D')
		read_inbox();

	while (received.length >= sizeof(struct frame)) {
		const struct frame *frame = (void *)received.bytes;

		if (received.length < sizeof(*frame) + frame->length)
			break;
		handle(frame, received.bytes + sizeof(*frame));
		buffer_consume(&received, sizeof(*frame) + frame->length);
	}
}

void mailbox_queue(enum kind kind, uint32_t stream, const void *payload, size_t length)
{
	struct frame frame = { kind, stream, length };

	buffer_append(&queued, &frame, sizeof(frame));
	buffer_append(&queued, payload, length);
}

void mailbox_queue_number(enum kind kind, uint32_t stream, int32_t number)
{
	mailbox_queue(kind, stream, &number, sizeof(number));
}

void mailbox_flush(void)
{
	ssize_t size;

	if (outbox_full || !queued.length)
		return;
	slot.length = queued.length < sizeof(slot.bytes) ? queued.length : sizeof(slot.bytes);
	memcpy(slot.bytes, queued.bytes, slot.length);
	buffer_consume(&queued, slot.length);
	size = WHOLE_BLOCKS(sizeof(slot.length) + slot.length);
	if (pwrite(disk, &slot, size, OUTBOX) != size)
		err(1, "outbox");
	outbox_full = true;
	ring('D');
}
