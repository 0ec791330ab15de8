// SPDX-License-Identifier: GPL-2.0-or-later
/* The exits that writes to the x2APIC cause. */
#include "entry.h"

#define MSR_TSC_DEADLINE 0x6e0
#define MSR_X2APIC_SPURIOUS 0x80f
#define MSR_X2APIC_TIMER 0x832
#define APIC_BASE_X2APIC BIT(10)
#define SPURIOUS_APIC_ENABLED 0x1ff
#define TIMER_MASKED BIT(16)
#define TIMER_TSC_DEADLINE BIT(18)

#define VECTOR 0x30
#define IPI_TO(cpu) ((u64)(cpu) << 32 | VECTOR)
/* KVM's fast path takes an interrupt for an APIC that is not there, and drops it. */
#define NOBODY 0xfe
/* Beyond the end of the case, but within the range of VMX's preemption timer. */
#define FAR_AHEAD BIT(31)

extern char end_interrupt[];

static volatile bool partner_is_ready;
static u64 deadline;

static inline void wait_for_interrupt(void)
{
	asm volatile("sti; hlt; cli" : : : "rax", "rcx", "rdx", "memory");
}

TIMED(by_fast_path, wrmsr(MSR_X2APIC_ICR, IPI_TO(NOBODY)))
TIMED(by_deadline, wrmsr(MSR_TSC_DEADLINE, deadline))
TIMED(by_ipi, wrmsr(MSR_X2APIC_ICR, IPI_TO(1)); wait_for_interrupt())

static void use_x2apic(void)
{
	wrmsr(MSR_APIC_BASE, rdmsr(MSR_APIC_BASE) | APIC_BASE_X2APIC);
	wrmsr(MSR_X2APIC_SPURIOUS, SPURIOUS_APIC_ENABLED);
}

/* Each vCPU halts while it waits, so that the two can share one CPU of the host. */
static void answer_ipis(void)
{
	use_x2apic();
	partner_is_ready = true;
	for (;;) {
		wait_for_interrupt();
		wrmsr(MSR_X2APIC_ICR, IPI_TO(0));
	}
}

static void time_deadline(void)
{
	if (!cpuid_bit(1, ECX, 24)) {
		report_skip("tsc-deadline needs the TSC-deadline timer");
		return;
	}
	/* KVM arms a masked timer all the same, and on a slow host it may expire. */
	wrmsr(MSR_X2APIC_TIMER, TIMER_MASKED | TIMER_TSC_DEADLINE | VECTOR);
	deadline = fenced_tsc() + FAR_AHEAD;
	benchmark("tsc-deadline", try_in_kernel, by_deadline);
	wrmsr(MSR_TSC_DEADLINE, 0);
}

void time_apic(bool exits, bool ipi)
{
	if (!cpuid_bit(1, ECX, 21)) {
		report_skip("fast-path, tsc-deadline and ipi need x2APIC");
		return;
	}
	set_vector(VECTOR, end_interrupt);
	if (ipi && cpu_count() > 1) {
		start_cpu(1, answer_ipis);
		while (!partner_is_ready)
			pause();
	}
	use_x2apic();

	if (exits) {
		benchmark("fast-path", try_in_kernel, by_fast_path);
		time_deadline();
	}
	if (partner_is_ready)
		benchmark("ipi", try_in_kernel, by_ipi);
	else if (ipi)
		report_skip("ipi needs two vCPUs");
}
