/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The runtime of the bare guests. It keeps to kvm-unit-tests' contract with its runner. */
#ifndef GUEST_H
#define GUEST_H

#include "layout.h"
#include "marker.h"
#include "x86.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof(*(array)))
#define REPEAT(count) for (u64 left = (count); left; left--)
#define PRINTF(n) __attribute__((format(printf, n, n + 1)))

/* Above the identity map, each test has a slot of the PML4. */
#define PML4_SLOT(slot) ((u64)(slot) << 39)
#define PAGE_TABLE(name) static u64 name[512] __attribute__((aligned(PAGE_SIZE)))
#define PTE_PRESENT_WRITABLE_USER 0x7

/* Each guest has one. What it returns is the exit code. */
int main(void);

/* report.c. printf knows %s, %d, %ld, %lu and %lx. */
PRINTF(1) void printf(const char *format, ...);
PRINTF(2) void report(bool passed, const char *format, ...);
PRINTF(1) void report_skip(const char *format, ...);
int report_summary(void);
__attribute__((noreturn)) void exit(int code);
__attribute__((noreturn)) void halt_forever(void);

/* arguments.c: what the boot loader says, such as the words of -append. */
bool has_argument(const char *word);
/* The number in a word such as "name=12". */
u64 number_argument(const char *name, u64 otherwise);
/* In bytes, up to the first hole. */
u64 memory_size(void);

/* cpus.c. A CPU's number is its APIC id, and its vCPU index. */
int cpu_count(void);
int this_cpu(void);
/* Start a function on another CPU, and do not wait. The APIC must not be in x2APIC mode yet. */
void start_cpu(int cpu, void (*function)(void));
/* Run a function on a CPU and wait for it. An AP halts for good afterwards, until started anew. */
void run_on_cpu(int cpu, void (*function)(void));

/* faults.c. The first two return the vector of the function's fault, or NO_FAULT. */
int try_in_kernel(void (*function)(u64), u64 argument);
int try_in_user(void (*function)(u64), u64 argument);
/* Returns the previous handler. */
void *set_vector(int vector, void *handler);
void load_descriptor_tables(int cpu);

extern u64 pml4[512];

#endif
