# SPDX-License-Identifier: GPL-2.0-or-later
CFLAGS := -O2 -Wall -Wextra -Werror -std=gnu11 -D_GNU_SOURCE -s

all: drain-samples read-memory trace-code

trace-code: LDLIBS := -l:libbpf.so.1
