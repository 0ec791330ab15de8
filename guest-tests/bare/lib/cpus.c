// SPDX-License-Identifier: GPL-2.0-or-later
#include "guest.h"

#define APIC_ICR_LOW ((volatile u32 *)0xfee00300)
#define APIC_ICR_HIGH ((volatile u32 *)0xfee00310)
#define ICR_INIT 0x4500
#define ICR_STARTUP 0x4600
#define FW_CFG_SELECTOR 0x510
#define FW_CFG_DATA 0x511
#define FW_CFG_NB_CPUS 5

static struct per_cpu {
	u64 caller_stack; /* calls.S finds it at %gs:0 */
	int number;
} per_cpu[MAX_CPUS];

/* start.S picks a stack by it. */
int starting_cpu;
static void (*volatile ap_function)(void);

extern const char ap_start[], ap_start_end[];

int cpu_count(void)
{
	int count;

	asm volatile("outw %w0, %w1" : : "a"(FW_CFG_NB_CPUS), "d"(FW_CFG_SELECTOR));
	count = inb(FW_CFG_DATA);
	return count < MAX_CPUS ? count : MAX_CPUS;
}

int this_cpu(void)
{
	int number;

	asm("mov %%gs:%c1, %0" : "=r"(number) : "i"(offsetof(struct per_cpu, number)));
	return number;
}

void start_cpu(int cpu, void (*function)(void))
{
	volatile char *page = (char *)(AP_START_PAGE * PAGE_SIZE);

	for (int i = 0; i < ap_start_end - ap_start; i++)
		page[i] = ap_start[i];
	starting_cpu = cpu;
	ap_function = function;
	asm volatile("" : : : "memory");
	*APIC_ICR_HIGH = cpu << 24;
	*APIC_ICR_LOW = ICR_INIT;
	*APIC_ICR_LOW = ICR_STARTUP | AP_START_PAGE;
}

void run_on_cpu(int cpu, void (*function)(void))
{
	if (cpu == this_cpu()) {
		function();
		return;
	}
	start_cpu(cpu, function);
	while (ap_function)
		asm volatile("" : : : "memory");
}

void cpu_main(int cpu)
{
	per_cpu[cpu].number = cpu;
	wrmsr(MSR_GS_BASE, (u64)&per_cpu[cpu]);
	load_descriptor_tables(cpu);
	if (!cpu)
		exit(main());
	ap_function();
	ap_function = NULL;
	halt_forever();
}
