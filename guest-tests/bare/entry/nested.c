// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * The smallest hypervisor: one sample enters its guest, which at once makes a hypercall. That
 * guest shares our page tables, below an identity map of EPT or NPT if KVM offers one.
 */
#include "entry.h"

#define XCR0_X87_SSE_AVX 0x7
#define ANY_ACCESS 0x7
#define RFLAGS_RESERVED 0x2
#define DR7_RESERVED 0x400

#define MSR_FEATURE_CONTROL 0x3a
#define FEATURE_CONTROL_LOCKED BIT(0)
#define FEATURE_CONTROL_VMX BIT(2)
#define MSR_VMX_BASIC 0x480
#define MSR_VMX_PIN_CONTROLS 0x481
#define MSR_VMX_CPU_CONTROLS 0x482
#define MSR_VMX_EXIT_CONTROLS 0x483
#define MSR_VMX_ENTRY_CONTROLS 0x484
#define MSR_VMX_SECONDARY_CONTROLS 0x48b
#define CPU_HAS_SECONDARY BIT(31)
#define SECONDARY_EPT BIT(1)
/* The same bit of the exit controls and of the entry controls. */
#define LONG_MODE BIT(9)
#define EPT_LARGE_WRITE_BACK 0xb0
#define EPTP_FOUR_LEVELS_WRITE_BACK 0x1e
#define VMX_CODE_64 0xa09b
#define VMX_BUSY_TSS 0x8b
#define VMX_UNUSABLE BIT(16)
#define VMX_EXIT_VMCALL 18

/* A field of a segment is that of ES, plus twice the segment's number. */
enum { ES, CS, SS, DS, FS, GS, LDTR, TR };
enum {
	GUEST_ES_SELECTOR = 0x800, HOST_CS_SELECTOR = 0xc02, HOST_SS_SELECTOR = 0xc04,
	HOST_TR_SELECTOR = 0xc0c, EPT_POINTER = 0x201a, VMCS_LINK_POINTER = 0x2800,
	PIN_CONTROLS = 0x4000, CPU_CONTROLS = 0x4002, EXIT_CONTROLS = 0x400c,
	ENTRY_CONTROLS = 0x4012, SECONDARY_CONTROLS = 0x401e, EXIT_REASON = 0x4402,
	GUEST_ES_LIMIT = 0x4800, GUEST_ES_RIGHTS = 0x4814, GUEST_CR0 = 0x6800,
	GUEST_CR3 = 0x6802, GUEST_CR4 = 0x6804, GUEST_DR7 = 0x681a, GUEST_RIP = 0x681e,
	GUEST_RFLAGS = 0x6820, HOST_CR0 = 0x6c00, HOST_CR3 = 0x6c02, HOST_CR4 = 0x6c04,
	HOST_GS_BASE = 0x6c08, HOST_GDTR_BASE = 0x6c0c, HOST_IDTR_BASE = 0x6c0e,
	HOST_RIP = 0x6c16,
};

#define MSR_PAT 0x277
#define MSR_HOST_SAVE_AREA 0xc0010117
#define EFER_SVME BIT(12)
#define INTERCEPT_VMRUN_VMMCALL 0x3
#define NPT_LARGE 0x80
#define SVM_CODE_64 0xa9bul
#define SVM_EXIT_VMMCALL 0x81

/* Offsets in bytes. */
enum {
	VMCB_INTERCEPTS = 0x10, VMCB_ASID = 0x58, VMCB_EXIT_CODE = 0x70, VMCB_NPT = 0x90,
	VMCB_NPT_CR3 = 0xb0, VMCB_CS = 0x410, VMCB_EFER = 0x4d0, VMCB_CR4 = 0x548,
	VMCB_CR3 = 0x550, VMCB_CR0 = 0x558, VMCB_DR7 = 0x560, VMCB_RFLAGS = 0x570,
	VMCB_RIP = 0x578, VMCB_PAT = 0x668,
};
#define VMCB(offset) control[(offset) / 8]

void vmx_launch(void), vmx_resume(void);
extern char vmx_exit[], vmx_guest[], svm_guest[];

/* The VMXON region and the VMCS, or else the host's save area and the VMCB. */
PAGE_TABLE(host_area);
PAGE_TABLE(control);
PAGE_TABLE(nested_pml4);
PAGE_TABLE(nested_pdpt);
PAGE_TABLE(nested_directory);

TIMED(by_vmresume, vmx_resume())
TIMED(by_vmrun, asm volatile("vmrun" : : "a"(control) : "memory"))

/* For EPT or NPT. Were these our own page tables, KVM would drop its shadow of them each time. */
static u64 identity_map(u64 large_page)
{
	nested_pml4[0] = (u64)nested_pdpt | ANY_ACCESS;
	nested_pdpt[0] = (u64)nested_directory | ANY_ACCESS;
	for (u64 i = 0; i < ARRAY_SIZE(nested_directory); i++)
		nested_directory[i] = i * LARGE_PAGE_SIZE | large_page | ANY_ACCESS;
	return (u64)nested_pml4;
}

static void vmwrite(u64 field, u64 value)
{
	asm volatile("vmwrite %1, %0" : : "r"(field), "r"(value) : "cc");
}

static u64 vmread(u64 field)
{
	u64 value;

	asm volatile("vmread %1, %0" : "=r"(value) : "r"(field) : "cc");
	return value;
}

/* Set the controls that must be set, and `wanted` if it may be. Returns whether it may. */
static bool set_controls(u64 field, u32 msr, u32 wanted)
{
	u64 allowed = rdmsr(msr);
	u32 controls = (wanted | allowed) & allowed >> 32;

	vmwrite(field, controls);
	return controls & wanted;
}

static void set_vmx_controls(void)
{
	set_controls(PIN_CONTROLS, MSR_VMX_PIN_CONTROLS, 0);
	set_controls(EXIT_CONTROLS, MSR_VMX_EXIT_CONTROLS, LONG_MODE);
	set_controls(ENTRY_CONTROLS, MSR_VMX_ENTRY_CONTROLS, LONG_MODE);
	vmwrite(VMCS_LINK_POINTER, -1);
	if (set_controls(CPU_CONTROLS, MSR_VMX_CPU_CONTROLS, CPU_HAS_SECONDARY) &&
	    set_controls(SECONDARY_CONTROLS, MSR_VMX_SECONDARY_CONTROLS, SECONDARY_EPT))
		vmwrite(EPT_POINTER, identity_map(EPT_LARGE_WRITE_BACK) | EPTP_FOUR_LEVELS_WRITE_BACK);
}

/* An exit loses the TSS, so nothing may run in ring 3 afterwards. */
static void set_vmx_host(void)
{
	struct {
		u16 limit;
		u64 base;
	} __attribute__((packed)) gdt, idt;

	asm("sgdt %0; sidt %1" : "=m"(gdt), "=m"(idt));
	vmwrite(HOST_GDTR_BASE, gdt.base);
	vmwrite(HOST_IDTR_BASE, idt.base);
	vmwrite(HOST_GS_BASE, rdmsr(MSR_GS_BASE));
	vmwrite(HOST_CS_SELECTOR, KERNEL_CS);
	vmwrite(HOST_SS_SELECTOR, KERNEL_DS);
	vmwrite(HOST_TR_SELECTOR, FIRST_TSS);
	vmwrite(HOST_CR0, read_cr0());
	vmwrite(HOST_CR3, read_cr3());
	vmwrite(HOST_CR4, read_cr4());
	vmwrite(HOST_RIP, (u64)vmx_exit);
}

static void set_vmx_guest(void)
{
	for (int segment = ES; segment <= LDTR; segment++)
		vmwrite(GUEST_ES_RIGHTS + 2 * segment, VMX_UNUSABLE);
	vmwrite(GUEST_ES_SELECTOR + 2 * CS, KERNEL_CS);
	vmwrite(GUEST_ES_LIMIT + 2 * CS, UINT32_MAX);
	vmwrite(GUEST_ES_RIGHTS + 2 * CS, VMX_CODE_64);
	vmwrite(GUEST_ES_RIGHTS + 2 * TR, VMX_BUSY_TSS);
	vmwrite(GUEST_CR0, read_cr0());
	vmwrite(GUEST_CR3, read_cr3());
	vmwrite(GUEST_CR4, read_cr4() & ~CR4_OSXSAVE);
	vmwrite(GUEST_DR7, DR7_RESERVED);
	vmwrite(GUEST_RFLAGS, RFLAGS_RESERVED);
	vmwrite(GUEST_RIP, (u64)vmx_guest);
}

static void launch_vmx(u64 vmcs)
{
	const u64 *region = host_area;

	if (!(rdmsr(MSR_FEATURE_CONTROL) & FEATURE_CONTROL_LOCKED))
		wrmsr(MSR_FEATURE_CONTROL, FEATURE_CONTROL_LOCKED | FEATURE_CONTROL_VMX);
	write_cr4(read_cr4() | CR4_VMXE);
	host_area[0] = control[0] = (u32)rdmsr(MSR_VMX_BASIC);
	asm volatile("vmxon %0; vmclear %1; vmptrld %1" : : "m"(region), "m"(vmcs) : "cc", "memory");
	set_vmx_controls();
	set_vmx_host();
	set_vmx_guest();
	vmx_launch();
}

static void launch_svm(u64 vmcb)
{
	wrmsr(MSR_EFER, rdmsr(MSR_EFER) | EFER_SVME);
	wrmsr(MSR_HOST_SAVE_AREA, (u64)host_area);
	VMCB(VMCB_INTERCEPTS) = INTERCEPT_VMRUN_VMMCALL;
	VMCB(VMCB_ASID) = 1;
	VMCB(VMCB_NPT) = cpuid_bit(0x8000000a, EDX, 0);
	VMCB(VMCB_NPT_CR3) = identity_map(NPT_LARGE);
	VMCB(VMCB_CR3) = read_cr3();
	VMCB(VMCB_PAT) = rdmsr(MSR_PAT);
	VMCB(VMCB_CS) = SVM_CODE_64 << 16 | KERNEL_CS;
	VMCB(VMCB_EFER) = rdmsr(MSR_EFER);
	VMCB(VMCB_CR0) = read_cr0();
	VMCB(VMCB_CR4) = read_cr4() & ~CR4_OSXSAVE;
	VMCB(VMCB_DR7) = DR7_RESERVED;
	VMCB(VMCB_RFLAGS) = RFLAGS_RESERVED;
	VMCB(VMCB_RIP) = (u64)svm_guest;
	asm volatile("vmrun" : : "a"(vmcb) : "memory");
}

void time_nested(void)
{
	/* We use AVX and our guest does not, so that KVM has state to switch between the two. */
	if (cpuid_bit(1, ECX, 26) && cpuid_bit(1, ECX, 28)) {
		write_cr4(read_cr4() | CR4_OSXSAVE);
		asm volatile("xsetbv" : : "a"(XCR0_X87_SSE_AVX), "c"(0), "d"(0));
	}
	if (cpuid_bit(1, ECX, 5) &&
	    try_in_kernel(launch_vmx, (u64)control) == NO_FAULT &&
	    vmread(EXIT_REASON) == VMX_EXIT_VMCALL) {
		benchmark("nested", try_in_kernel, by_vmresume);
		asm volatile("vmxoff" : : : "cc");
	} else if (cpuid_bit(0x80000001, ECX, 2) &&
		   try_in_kernel(launch_svm, (u64)control) == NO_FAULT &&
		   VMCB(VMCB_EXIT_CODE) == SVM_EXIT_VMMCALL) {
		benchmark("nested", try_in_kernel, by_vmrun);
		asm volatile("stgi");
	} else {
		report_skip("nested needs a KVM that can run a nested guest");
	}
}
