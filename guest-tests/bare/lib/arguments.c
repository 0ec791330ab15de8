// SPDX-License-Identifier: GPL-2.0-or-later
#include "guest.h"

#define HAS_COMMAND_LINE BIT(2)

/* Stored by start.S. */
u32 multiboot_info;

u64 memory_size(void)
{
	const u32 *info = (const u32 *)(u64)multiboot_info;

	/* KiB above the first MiB. */
	return (info[2] + 1024ul) * 1024;
}

static const char *command_line(void)
{
	const u32 *info = (const u32 *)(u64)multiboot_info;

	return info[0] & HAS_COMMAND_LINE ? (const char *)(u64)info[4] : "";
}

/* What follows @prefix in the first word that has it before @end. The image's path is no word. */
static const char *find_word(const char *prefix, char end)
{
	for (const char *at = command_line(); *at; at++) {
		int n = 0;

		if (*at != ' ')
			continue;
		while (prefix[n] && at[1 + n] == prefix[n])
			n++;
		if (!prefix[n] && (at[1 + n] ? : ' ') == end)
			return at + 1 + n;
	}
	return NULL;
}

bool has_argument(const char *word)
{
	return find_word(word, ' ');
}

u64 number_argument(const char *name, u64 otherwise)
{
	const char *at = find_word(name, '=');
	u64 value = 0;

	if (!at)
		return otherwise;
	while (*++at >= '0' && *at <= '9')
		value = 10 * value + *at - '0';
	if ((*at && *at != ' ') || at[-1] == '=') {
		printf("ABORT: %s= needs a decimal number\n", name);
		exit(63);
	}
	return value;
}
