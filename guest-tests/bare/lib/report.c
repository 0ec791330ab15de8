// SPDX-License-Identifier: GPL-2.0-or-later
#include <stdarg.h>

#include "guest.h"

#define COM1 0x3f8
#define COM1_STATUS (COM1 + 5)
#define TRANSMITTER_EMPTY 0x20
#define EXIT_PORT 0xf4
#define ALL_SKIPPED 38

static int checks, failures, skips;

static void put_char(char c)
{
	if (c == '\n')
		put_char('\r');
	while (!(inb(COM1_STATUS) & TRANSMITTER_EMPTY))
		pause();
	outb(COM1, c);
}

static void put_text(const char *text)
{
	while (*text)
		put_char(*text++);
}

static void put_number(u64 value, unsigned int base)
{
	if (value >= base)
		put_number(value / base, base);
	put_char("0123456789abcdef"[value % base]);
}

static void put_signed(long value)
{
	if (value < 0)
		put_char('-');
	put_number(value < 0 ? -value : value, 10);
}

static void put_formatted(const char *format, va_list arguments)
{
	for (; *format; format++) {
		if (*format != '%')
			put_char(*format);
		else if (*++format == 's')
			put_text(va_arg(arguments, const char *));
		else if (*format == 'd')
			put_signed(va_arg(arguments, int));
		else if (*++format == 'd')
			put_signed(va_arg(arguments, long));
		else
			put_number(va_arg(arguments, u64), *format == 'x' ? 16 : 10);
	}
}

#define PUT_ARGUMENTS(prefix, format, suffix)           \
	do {                                            \
		va_list arguments;                      \
		va_start(arguments, format);            \
		put_text(prefix);                       \
		put_formatted(format, arguments);       \
		put_text(suffix);                       \
		va_end(arguments);                      \
	} while (0)

void printf(const char *format, ...)
{
	PUT_ARGUMENTS("", format, "");
}

void report(bool passed, const char *format, ...)
{
	checks++;
	failures += !passed;
	PUT_ARGUMENTS(passed ? "PASS: " : "FAIL: ", format, "\n");
}

void report_skip(const char *format, ...)
{
	checks++;
	skips++;
	PUT_ARGUMENTS("SKIP: ", format, "\n");
}

int report_summary(void)
{
	printf("SUMMARY: %d tests", checks);
	if (failures)
		printf(", %d unexpected failures", failures);
	if (skips)
		printf(", %d skipped", skips);
	printf("\n");
	return checks == skips ? ALL_SKIPPED : failures > 0;
}

void halt_forever(void)
{
	for (;;)
		asm volatile("cli; hlt");
}

void exit(int code)
{
	/* This only asks QEMU to stop. */
	outb(EXIT_PORT, code);
	halt_forever();
}
