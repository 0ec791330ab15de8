// SPDX-License-Identifier: GPL-2.0-or-later
#include "entry.h"

#define POST_CODE_PORT 0x80
#define IOAPIC_SELECT ((volatile u32 *)0xfec00000)
/* A plain buffer in QEMU's pc-testdev. */
#define TEST_DEVICE_MEMORY ((volatile u32 *)0xff000000)

static u64 cr0;

TIMED(by_cpuid, cpuid(0, EAX))
TIMED(by_vmcall, hypercall(true))
TIMED(by_vmmcall, hypercall(false))
TIMED(by_msr, rdmsr(MSR_APIC_BASE))
TIMED(by_mmio_in_kernel, *IOAPIC_SELECT)
TIMED(by_mmio_in_qemu, *TEST_DEVICE_MEMORY)
TIMED(by_port_in_kernel, inb(PIC_MASK_PORT))
TIMED(by_port_in_qemu, outb(POST_CODE_PORT, 0))
TIMED(by_cr0_wp, write_cr0(cr0 & ~CR0_WP); write_cr0(cr0))

void time_exits(void)
{
	benchmark("cpuid", try_in_kernel, by_cpuid);
	benchmark("hypercall", try_in_kernel, is_intel() ? by_vmcall : by_vmmcall);
	benchmark("msr", try_in_kernel, by_msr);
	benchmark("mmio-in-kernel", try_in_kernel, by_mmio_in_kernel);
	benchmark("mmio-in-qemu", try_in_kernel, by_mmio_in_qemu);
	benchmark("port-in-kernel", try_in_kernel, by_port_in_kernel);
	benchmark("port-in-qemu", try_in_kernel, by_port_in_qemu);
	cr0 = read_cr0();
	benchmark("cr0-wp", try_in_kernel, by_cr0_wp);
}
