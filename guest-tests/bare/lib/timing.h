/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Time one operation at a time, and report the spread. */
#ifndef TIMING_H
#define TIMING_H

#include "guest.h"

#define MAX_SAMPLES 10000
#define MAX_TRACED 8

/* Ticks of the TSC. A second series is for operations that are timed in two parts. */
extern u64 samples[2][MAX_SAMPLES];

/* Define a function that times its operation a number of times. Nothing in it exits. */
#define TIMED(name, operation)                                  \
	static void name(u64 count)                             \
	{                                                       \
		for (u64 i = 0; i < count; i++) {               \
			u64 start = fenced_tsc();               \
			operation;                              \
			samples[0][i] = fenced_tsc() - start;   \
		}                                               \
	}

typedef int ring(void (*function)(u64), u64 argument);

/* Whether -append asks for a case. It names some, or else it asks for all. */
bool is_wanted(const char *group);
u64 sample_count(void);

/* Warm up, then run `count` operations in the region `name`. Reports whether that worked. */
void measure(const char *name, ring *run, void (*timed)(u64), u64 count);
/*
 * "INFO: time NAME REGION samples=N min=N median=N p99=N", unless the argument "count" is given.
 * With the argument "trace", it then takes up to MAX_TRACED more samples for a lab to trace, and
 * prints "INFO: trace NAME series=N TICKS...".
 */
void print_samples(const char *name, const char *region, int series, u64 count);
/* Both of the above, for the usual case. */
void benchmark(const char *name, ring *run, void (*timed)(u64));

#endif
