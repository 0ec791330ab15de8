// SPDX-License-Identifier: GPL-2.0-or-later
#include "timing.h"

#define WARM_UP 2

u64 samples[2][MAX_SAMPLES];

static const char *region_name;
static void (*region_body)(u64);

bool is_wanted(const char *group)
{
	return !has_argument("only") || has_argument(group);
}

u64 sample_count(void)
{
	u64 count = number_argument("samples", 1000);

	if (count < 1 || count > MAX_SAMPLES) {
		printf("ABORT: samples= must be from 1 to %d\n", MAX_SAMPLES);
		exit(63);
	}
	return count;
}

/* In the ring of the operation, so that getting there is not part of the region. */
static void run_region(u64 count)
{
	region_body(WARM_UP);
	region_begin(region_name);
	region_body(count);
	region_end();
}

void measure(const char *name, ring *run, void (*timed)(u64), u64 count)
{
	/* The host must have mapped the samples before the region begins. */
	for (u64 i = 0; i < count; i++)
		((volatile u64 *)samples[0])[i] = ((volatile u64 *)samples[1])[i] = 0;
	region_name = name;
	region_body = timed;
	report(run(run_region, count) == NO_FAULT, "%s", name);
}

static void sort(u64 *values, u64 count)
{
	for (u64 gap = count / 2; gap; gap = gap == 2 ? 1 : gap * 5 / 11) {
		for (u64 i = gap; i < count; i++) {
			u64 value = values[i], j = i;

			for (; j >= gap && values[j - gap] > value; j -= gap)
				values[j] = values[j - gap];
			values[j] = value;
		}
	}
}

void print_samples(const char *name, const char *region, int series, u64 count)
{
	u64 *values = samples[series];

	if (has_argument("count"))
		return;
	sort(values, count);
	printf("INFO: time %s %s samples=%lu min=%lu median=%lu p99=%lu\n", name, region, count,
	       values[0], values[(count - 1) / 2], values[(count * 99 + 99) / 100 - 1]);
}

void benchmark(const char *name, ring *run, void (*timed)(u64))
{
	measure(name, run, timed, sample_count());
	print_samples(name, name, 0, sample_count());
}
