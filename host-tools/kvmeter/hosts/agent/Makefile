# SPDX-License-Identifier: GPL-2.0-or-later
CFLAGS := -O2 -Wall -Wextra -Werror -std=gnu11 -D_GNU_SOURCE

agent: agent.c mailbox.c streams.c terminal.c $(wildcard *.h)
	$(CC) $(CFLAGS) -static -s -o $@ $(filter %.c,$^)
