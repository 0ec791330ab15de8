// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Report each maskable feature's CPUID bit, and what happens when it is used regardless:
 * "INFO: pcid cpuid=0 use=#GP". A feature that KVM enforces must work exactly if it is offered.
 * With the argument "stay", the guest halts instead of exiting.
 */
#include "guest.h"

static u64 supervisor_pml4[512] __attribute__((aligned(PAGE_SIZE)));

static void set_cr4_bit(u64 bit)
{
	write_cr4(read_cr4() | bit);
	write_cr4(read_cr4() & ~bit);
}

static void run_invpcid(u64 unused)
{
	invpcid(INVPCID_ALL_GLOBAL, unused, 0);
}

static const struct feature {
	const char *name;
	u32 leaf;
	int cpuid_register, bit;
	void (*use)(u64);
	u64 argument;
	int fault;
} features[] = {
	{ "pcid", 1, ECX, 17, set_cr4_bit, CR4_PCIDE, GP_VECTOR },
	{ "invpcid", 7, EBX, 10, run_invpcid, 0, UD_VECTOR },
	{ "smep", 7, EBX, 7, set_cr4_bit, CR4_SMEP, GP_VECTOR },
	{ "smap", 7, EBX, 20, set_cr4_bit, CR4_SMAP, GP_VECTOR },
	{ "fsgsbase", 7, EBX, 0, set_cr4_bit, CR4_FSGSBASE, GP_VECTOR },
	{ "umip", 7, ECX, 2, set_cr4_bit, CR4_UMIP, GP_VECTOR },
	{ "pku", 7, ECX, 3, set_cr4_bit, CR4_PKE, GP_VECTOR },
#define HIDDEN_ONLY NULL, 0, 0
	{ "erms", 7, EBX, 9, HIDDEN_ONLY },
	{ "fsrm", 7, EDX, 4, HIDDEN_ONLY },
	{ "md-clear", 7, EDX, 10, HIDDEN_ONLY },
	{ "flush-l1d", 7, EDX, 28, HIDDEN_ONLY },
	{ "spec-ctrl", 7, EDX, 26, HIDDEN_ONLY },
	{ "stibp", 7, EDX, 27, HIDDEN_ONLY },
	{ "ssbd", 7, EDX, 31, HIDDEN_ONLY },
	{ "ibpb", 0x80000008, EBX, 12, HIDDEN_ONLY },
	{ "ibrs", 0x80000008, EBX, 14, HIDDEN_ONLY },
	{ "amd-stibp", 0x80000008, EBX, 15, HIDDEN_ONLY },
	{ "amd-ssbd", 0x80000008, EBX, 24, HIDDEN_ONLY },
	{ "virt-ssbd", 0x80000008, EBX, 25, HIDDEN_ONLY },
};

static const char *outcome(int vector)
{
	return vector == NO_FAULT ? "ok" : vector == GP_VECTOR ? "#GP" :
	       vector == UD_VECTOR ? "#UD" : "other";
}

static void try_features(void)
{
	int wrong = 0;

	/* SMEP and SMAP would stop the kernel from running on user pages. */
	write_cr3((u64)supervisor_pml4);
	for (const struct feature *f = features; f < features + ARRAY_SIZE(features); f++) {
		bool offered = cpuid_bit(f->leaf, f->cpuid_register, f->bit);
		int vector = f->use ? try_in_kernel(f->use, f->argument) : NO_FAULT;

		printf("INFO: cpu%d %s cpuid=%d use=%s\n", this_cpu(), f->name, offered,
		       f->use ? outcome(vector) : "untried");
		wrong += f->use && vector != (offered ? NO_FAULT : f->fault);
	}
	report(!wrong, "CPU %d: a feature works exactly if it is offered", this_cpu());

	/* Leave something in use, which the next mask may have to take away. */
	if (has_pcid())
		write_cr4(read_cr4() | CR4_PCIDE);
}

int main(void)
{
	int status;

	supervisor_pml4[0] = pml4[0] & ~BIT(2);
	for (int cpu = 0; cpu < cpu_count(); cpu++)
		run_on_cpu(cpu, try_features);
	status = report_summary();
	if (has_argument("stay"))
		halt_forever();
	return status;
}
