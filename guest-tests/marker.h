/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Mark a region for QEMU's x-kvmeter-marker. For bare guests and Linux programs alike. */
#ifndef KVMETER_MARKER_H
#define KVMETER_MARKER_H

#define MARKER_PORT 0x5e0
#define MARKER_BEGIN 0x01
#define MARKER_END 0x02
#define MARKER_SIGNATURE 'K'

static inline void marker_write(unsigned char byte)
{
	__asm__ volatile("outb %0, %w1" : : "a"(byte), "d"(MARKER_PORT) : "memory");
}

static inline int marker_present(void)
{
	unsigned char byte;

	__asm__ volatile("inb %w1, %0" : "=a"(byte) : "d"(MARKER_PORT));
	return byte == MARKER_SIGNATURE;
}

static inline void region_begin(const char *name)
{
	while (*name)
		marker_write(*name++);
	marker_write(MARKER_BEGIN);
}

/* Ends the innermost region that this vCPU began. */
static inline void region_end(void)
{
	marker_write(MARKER_END);
}

#endif
