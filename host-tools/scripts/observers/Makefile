# SPDX-License-Identifier: GPL-2.0-or-later
observe: observe.c
	$(CC) -std=gnu11 -O2 -Wall -Wextra -Werror -static -s -o $@ $<
