// SPDX-License-Identifier: GPL-2.0-or-later
#include "timing.h"

#define WARM_UP 2
/* In one case. A trace takes about 100 bytes for each. */
#define MOST_TRACED_TICKS 200000

u64 samples[2][MAX_SAMPLES];

static const char *region_name;
static void (*region_body)(u64);
static ring *region_ring;

static struct {
	int series, count;
	u64 median, ticks[MAX_TRACED];
} traced;

void trace_begin(void);
void trace_end(void);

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
	region_ring = run;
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

/* An interrupt may fall into a sample, so go on until one is as long as the median. */
static void run_traced(u64 most)
{
	u64 ticks;

	region_body(WARM_UP);
	trace_begin();
	do {
		region_body(1);
		ticks = traced.ticks[traced.count++] = samples[traced.series][0];
	} while (ticks != traced.median && (u64)traced.count < most);
	trace_end();
}

static void trace(const char *name, int series, u64 median)
{
	u64 most = MOST_TRACED_TICKS / (median + samples[!series][0] + 1), other[WARM_UP];

	if (!most)
		return;
	traced.series = series;
	traced.median = median;
	traced.count = 0;
	/* The other series may not have been printed yet. */
	for (int i = 0; i < WARM_UP; i++)
		other[i] = samples[!series][i];
	report(region_ring(run_traced, most < MAX_TRACED ? most : MAX_TRACED) == NO_FAULT,
	       "%s, traced", name);
	for (int i = 0; i < WARM_UP; i++)
		samples[!series][i] = other[i];

	printf("INFO: trace %s series=%d", name, series);
	for (int i = 0; i < traced.count; i++)
		printf(" %lu", traced.ticks[i]);
	printf("\n");
}

void print_samples(const char *name, const char *region, int series, u64 count)
{
	u64 *values = samples[series];

	if (has_argument("count"))
		return;
	sort(values, count);
	printf("INFO: time %s %s samples=%lu min=%lu median=%lu p99=%lu\n", name, region, count,
	       values[0], values[(count - 1) / 2], values[(count * 99 + 99) / 100 - 1]);
	if (has_argument("trace"))
		trace(name, series, values[(count - 1) / 2]);
}

void benchmark(const char *name, ring *run, void (*timed)(u64))
{
	measure(name, run, timed, sample_count());
	print_samples(name, name, 0, sample_count());
}
