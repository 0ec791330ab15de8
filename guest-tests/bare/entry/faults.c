// SPDX-License-Identifier: GPL-2.0-or-later
/* A store in ring 3 to an absent page, which the handler maps. Between samples, one INVLPG. */
#include "entry.h"

#define SLOT 1
#define ABSENT_WRITABLE_USER 0x6
/* So far apart that each store faults in the host too, even if that uses huge pages. */
#define FRESH_STRIDE LARGE_PAGE_SIZE
/* Traced samples use up fresh memory too. */
#define FRESH_SAMPLES (has_argument("trace") ? 32u : 48u)

extern char map_page[], map_page_with_stamps[], unmap_page[];

PAGE_TABLE(pdpt);
PAGE_TABLE(directory);
u64 fault_page_table[512] __attribute__((aligned(PAGE_SIZE)));
volatile u64 fault_entered, fault_leaving;

static u64 frame, stride;

static inline void next_page(void)
{
	frame += stride;
	asm volatile("syscall"
		     :
		     : "D"(frame | ABSENT_WRITABLE_USER), "S"(PML4_SLOT(SLOT))
		     : "rcx", "r11", "memory");
}

static inline void store(void)
{
	asm volatile("movl $1, (%0)" : : "r"(PML4_SLOT(SLOT)) : "rax", "rdx", "memory");
}

static void round_trips(u64 count)
{
	for (u64 i = 0; i < count; i++) {
		u64 start;

		next_page();
		start = fenced_tsc();
		store();
		samples[0][i] = fenced_tsc() - start;
	}
}

static void one_way_trips(u64 count)
{
	for (u64 i = 0; i < count; i++) {
		u64 start, end;

		next_page();
		start = fenced_tsc();
		store();
		end = fenced_tsc();
		samples[0][i] = fault_entered - start;
		samples[1][i] = end - fault_leaving;
	}
}

/* The names of the round trip's region, the stamped one's, and that one's two parts. */
static void time_both_ways(const char *const names[4], u64 count)
{
	void *previous = set_vector(PF_VECTOR, map_page);

	measure(names[0], try_in_user, round_trips, count);
	print_samples(names[0], names[0], 0, count);
	set_vector(PF_VECTOR, map_page_with_stamps);
	measure(names[1], try_in_user, one_way_trips, count);
	print_samples(names[2], names[1], 0, count);
	print_samples(names[3], names[1], 1, count);
	set_vector(PF_VECTOR, previous);
}

void time_faults(void)
{
	static const char *const mapped[] = { "fault", "fault-stamped", "fault-to-kernel",
					      "fault-to-user" };
	static const char *const fresh[] = { "fresh-fault", "fresh-fault-stamped",
					     "fresh-fault-to-kernel", "fresh-fault-to-user" };

	pml4[SLOT] = (u64)pdpt | PTE_PRESENT_WRITABLE_USER;
	pdpt[0] = (u64)directory | PTE_PRESENT_WRITABLE_USER;
	directory[0] = (u64)fault_page_table | PTE_PRESENT_WRITABLE_USER;
	wrmsr(MSR_LSTAR, (u64)unmap_page);

	frame = WORKING_SET_START;
	time_both_ways(mapped, sample_count());

	if (memory_size() < FRESH_END) {
		report_skip("fresh-fault needs 256 MiB of memory");
		return;
	}
	frame = FRESH_START;
	stride = FRESH_STRIDE;
	time_both_ways(fresh, sample_count() < FRESH_SAMPLES ? sample_count() : FRESH_SAMPLES);
}
