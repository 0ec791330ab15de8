# SPDX-License-Identifier: GPL-2.0-or-later
CFLAGS := -O2 -Wall -Wextra -Werror -std=gnu11

all: db web movable scan

scan: LDFLAGS := -static

# The first two lie at the same addresses, and the loader moves the third.
db: storm.c
	$(CC) $(CFLAGS) -DNAME=$@ -DTIMES=1 -static -o $@ $<
web: storm.c
	$(CC) $(CFLAGS) -DNAME=$@ -DTIMES=2 -static -fpatchable-function-entry=24 -o $@ $<
movable: storm.c
	$(CC) $(CFLAGS) -DNAME=$@ -DTIMES=3 -fpie -pie -o $@ $<
