/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Single instructions, and the bits that they take. */
#ifndef X86_H
#define X86_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef unsigned long u64;

#define BIT(n) (1ul << (n))
#define PAGE_SIZE 4096

#define CR0_WP BIT(16)
#define CR0_AM BIT(18)
#define CR3_NOFLUSH BIT(63)
#define CR4_MCE BIT(6)
#define CR4_UMIP BIT(11)
#define CR4_VMXE BIT(13)
#define CR4_FSGSBASE BIT(16)
#define CR4_PCIDE BIT(17)
#define CR4_OSXSAVE BIT(18)
#define CR4_SMEP BIT(20)
#define CR4_SMAP BIT(21)
#define CR4_PKE BIT(22)

#define MSR_APIC_BASE 0x1b
#define MSR_MCG_STATUS 0x17a
#define MSR_X2APIC_ICR 0x830
#define MSR_EFER 0xc0000080
#define MSR_STAR 0xc0000081
#define MSR_LSTAR 0xc0000082
#define MSR_GS_BASE 0xc0000101

#define UD_VECTOR 6
#define GP_VECTOR 13
#define PF_VECTOR 14

enum { INVPCID_ADDRESS, INVPCID_CONTEXT, INVPCID_ALL_GLOBAL, INVPCID_ALL_NONGLOBAL };
enum { EAX, EBX, ECX, EDX };

#define CONTROL_REGISTER(name)                                                  \
	static inline u64 read_##name(void)                                     \
	{                                                                       \
		u64 value;                                                      \
		asm volatile("mov %%" #name ", %0" : "=r"(value));              \
		return value;                                                   \
	}                                                                       \
	static inline void write_##name(u64 value)                              \
	{                                                                       \
		asm volatile("mov %0, %%" #name : : "r"(value) : "memory");     \
	}

CONTROL_REGISTER(cr0)
CONTROL_REGISTER(cr3)
CONTROL_REGISTER(cr4)

static inline u32 cpuid(u32 leaf, int which)
{
	u32 r[4];

	asm volatile("cpuid"
		     : "=a"(r[EAX]), "=b"(r[EBX]), "=c"(r[ECX]), "=d"(r[EDX])
		     : "a"(leaf), "c"(0));
	return r[which];
}

static inline bool cpuid_bit(u32 leaf, int which, int bit)
{
	return cpuid(leaf & 0x80000000, EAX) >= leaf && cpuid(leaf, which) & BIT(bit);
}

static inline bool has_pcid(void)
{
	return cpuid_bit(1, ECX, 17);
}

static inline bool has_invpcid(void)
{
	return cpuid_bit(7, EBX, 10);
}

static inline bool is_intel(void)
{
	return cpuid(0, EBX) == 0x756e6547; /* "Genu" */
}

static inline void invpcid(u64 type, u64 pcid, u64 address)
{
	struct {
		u64 pcid, address;
	} descriptor = { pcid, address };

	asm volatile("invpcid %0, %1" : : "m"(descriptor), "r"(type) : "memory");
}

static inline void invlpg(u64 address)
{
	asm volatile("invlpg (%0)" : : "r"(address) : "memory");
}

/* One that KVM does not know, and so returns from at once. */
static inline void hypercall(bool intel)
{
	u64 number = 0;

	if (intel)
		asm volatile("vmcall" : "+a"(number));
	else
		asm volatile("vmmcall" : "+a"(number));
}

static inline u64 rdmsr(u32 msr)
{
	u32 low, high;

	asm volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(msr));
	return (u64)high << 32 | low;
}

static inline void wrmsr(u32 msr, u64 value)
{
	asm volatile("wrmsr" : : "c"(msr), "a"((u32)value), "d"((u32)(value >> 32)) : "memory");
}

static inline u8 inb(u16 port)
{
	u8 value;

	asm volatile("inb %w1, %0" : "=a"(value) : "d"(port));
	return value;
}

static inline void outb(u16 port, u8 value)
{
	asm volatile("outb %0, %w1" : : "a"(value), "d"(port));
}

/* Fenced with LFENCE, since the CPUID that manuals suggest would exit. */
static inline u64 fenced_tsc(void)
{
	u32 low, high;

	asm volatile("lfence; rdtsc; lfence" : "=a"(low), "=d"(high) : : "memory");
	return (u64)high << 32 | low;
}

static inline void pause(void)
{
	asm volatile("pause" : : : "memory");
}

#endif
