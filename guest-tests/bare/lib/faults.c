// SPDX-License-Identifier: GPL-2.0-or-later
#include "guest.h"

#define INTERRUPT_GATE_FOR_ANY_RING 0xeeul
#define AVAILABLE_TSS 0x89ul
#define STUB_SIZE 16

static struct {
	u64 low, high;
} idt[256];

static struct tss {
	u32 reserved;
	u64 rsp0;
	u8 unused[92];
} __attribute__((packed)) tss[MAX_CPUS];

static u8 ring0_stacks[MAX_CPUS][PAGE_SIZE] __attribute__((aligned(16)));
static u8 user_stacks[MAX_CPUS][STACK_SIZE] __attribute__((aligned(16)));

extern u64 gdt[];
extern char vector_stubs[];
int enter_user(void (*function)(u64), u64 argument, void *stack);

void *set_vector(int vector, void *handler)
{
	u64 old = (idt[vector].low & 0xffff) | idt[vector].low >> 48 << 16, new = (u64)handler;

	idt[vector].low = (new & 0xffff) | KERNEL_CS << 16 | INTERRUPT_GATE_FOR_ANY_RING << 40 |
			  new >> 16 << 48;
	return (void *)old;
}

void load_descriptor_tables(int cpu)
{
	struct {
		u16 limit;
		void *base;
	} __attribute__((packed)) pointer = { sizeof(idt) - 1, idt };
	u16 selector = FIRST_TSS + 16 * cpu;
	u64 base = (u64)&tss[cpu];

	for (int vector = 0; !cpu && vector <= LEAVE_USER_VECTOR; vector++)
		set_vector(vector, vector_stubs + STUB_SIZE * vector);
	tss[cpu].rsp0 = (u64)ring0_stacks[cpu] + PAGE_SIZE;
	gdt[selector / 8] = (sizeof(struct tss) - 1) | (base & 0xffffff) << 16 |
			    AVAILABLE_TSS << 40 | base >> 24 << 56;
	asm volatile("lidt %0; ltr %1" : : "m"(pointer), "r"(selector) : "memory");
}

int try_in_user(void (*function)(u64), u64 argument)
{
	return enter_user(function, argument, user_stacks[this_cpu()] + STACK_SIZE);
}

void unexpected_fault(int vector, const u64 *frame)
{
	printf("ABORT: vector %d on CPU %d, stack %lx %lx\n", vector, this_cpu(), frame[0], frame[1]);
	exit(63);
}
