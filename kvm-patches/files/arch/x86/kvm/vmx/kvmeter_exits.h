/* SPDX-License-Identifier: GPL-2.0 */
/* VMX exit reasons, in vendor-neutral terms. */
#ifndef __KVM_X86_VMX_KVMETER_EXITS_H
#define __KVM_X86_VMX_KVMETER_EXITS_H

#include <linux/nospec.h>

#include "kvmeter/exits.h"
#include "kvmeter_compat.h"
#include "vmx.h"

/* The reasons that the basic exit reason decides by itself. */
static const u8 vmx_kvmeter_reasons[] = {
	[EXIT_REASON_EXTERNAL_INTERRUPT]	= KVMETER_REASON(external_interrupt),
	[EXIT_REASON_TRIPLE_FAULT]		= KVMETER_REASON(shutdown),
	[EXIT_REASON_INIT_SIGNAL]		= KVMETER_REASON(init_sipi),
	[EXIT_REASON_SIPI_SIGNAL]		= KVMETER_REASON(init_sipi),
	[EXIT_REASON_INTERRUPT_WINDOW]		= KVMETER_REASON(interrupt_window),
	[EXIT_REASON_NMI_WINDOW]		= KVMETER_REASON(nmi_window),
	[EXIT_REASON_TASK_SWITCH]		= KVMETER_REASON(task_switch),
	[EXIT_REASON_CPUID]			= KVMETER_REASON(cpuid),
	[EXIT_REASON_HLT]			= KVMETER_REASON(hlt),
	[EXIT_REASON_INVD]			= KVMETER_REASON(invd),
	[EXIT_REASON_INVLPG]			= KVMETER_REASON(invlpg),
	[EXIT_REASON_RDPMC]			= KVMETER_REASON(rdpmc),
	[EXIT_REASON_RDTSC]			= KVMETER_REASON(rdtsc),
	[EXIT_REASON_VMCALL]			= KVMETER_REASON(hypercall),
	[EXIT_REASON_VMCLEAR]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_VMLAUNCH]			= KVMETER_REASON(nested_entry),
	[EXIT_REASON_VMPTRLD]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_VMPTRST]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_VMREAD]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_VMRESUME]			= KVMETER_REASON(nested_entry),
	[EXIT_REASON_VMWRITE]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_VMOFF]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_VMON]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_DR_ACCESS]			= KVMETER_REASON(dr_access),
	[EXIT_REASON_IO_INSTRUCTION]		= KVMETER_REASON(io),
	[EXIT_REASON_MSR_READ]			= KVMETER_REASON(msr_read),
	[EXIT_REASON_MSR_WRITE]			= KVMETER_REASON(msr_write),
	[EXIT_REASON_MWAIT_INSTRUCTION]		= KVMETER_REASON(mwait),
	[EXIT_REASON_MONITOR_TRAP_FLAG]		= KVMETER_REASON(monitor_trap),
	[EXIT_REASON_MONITOR_INSTRUCTION]	= KVMETER_REASON(monitor),
	[EXIT_REASON_PAUSE_INSTRUCTION]		= KVMETER_REASON(pause),
	[EXIT_REASON_TPR_BELOW_THRESHOLD]	= KVMETER_REASON(tpr_threshold),
	[EXIT_REASON_APIC_ACCESS]		= KVMETER_REASON(apic_access),
	[EXIT_REASON_EOI_INDUCED]		= KVMETER_REASON(apic_eoi),
	[EXIT_REASON_GDTR_IDTR]			= KVMETER_REASON(descriptor_table),
	[EXIT_REASON_LDTR_TR]			= KVMETER_REASON(descriptor_table),
	[EXIT_REASON_EPT_VIOLATION]		= KVMETER_REASON(tdp_fault),
	[EXIT_REASON_EPT_MISCONFIG]		= KVMETER_REASON(tdp_misconfig),
	[EXIT_REASON_INVEPT]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_RDTSCP]			= KVMETER_REASON(rdtsc),
	[EXIT_REASON_PREEMPTION_TIMER]		= KVMETER_REASON(preemption_timer),
	[EXIT_REASON_INVVPID]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_WBINVD]			= KVMETER_REASON(wbinvd),
	[EXIT_REASON_XSETBV]			= KVMETER_REASON(xsetbv),
	[EXIT_REASON_APIC_WRITE]		= KVMETER_REASON(apic_write),
	[EXIT_REASON_INVPCID]			= KVMETER_REASON(invpcid),
	[EXIT_REASON_VMFUNC]			= KVMETER_REASON(nested_insn),
	[EXIT_REASON_PML_FULL]			= KVMETER_REASON(pml_full),
	[EXIT_REASON_BUS_LOCK]			= KVMETER_REASON(bus_lock),
	[EXIT_REASON_NOTIFY]			= KVMETER_REASON(notify),
};

static enum kvmeter_reason vmx_kvmeter_cr_reason(unsigned long qualification)
{
	/* The other access types are MOV to CR, and CLTS and LMSW on CR0. */
	bool read = ((qualification >> 4) & 3) == 1;

	switch (qualification & 15) {
	case 0:
		return KVMETER_REASON(cr0_write);
	case 3:
		return read ? KVMETER_REASON(cr3_read) : KVMETER_REASON(cr3_write);
	case 4:
		return KVMETER_REASON(cr4_write);
	case 8:
		return read ? KVMETER_REASON(cr8_read) : KVMETER_REASON(cr8_write);
	default:
		return KVMETER_REASON(other);
	}
}

static noinline unsigned long vmx_kvmeter_decode_reason(struct kvm_vcpu *vcpu)
{
	union vmx_exit_reason raw = vmx_kvmeter_raw_reason(vcpu);
	u32 basic = raw.basic;
	u32 intr_info;

	if (basic == VMX_KVMETER_NOT_ENTERED || raw.failed_vmentry)
		return KVMETER_REASON(entry_failed);

	if (basic == EXIT_REASON_CR_ACCESS)
		return vmx_kvmeter_cr_reason(vmx_get_exit_qual(vcpu));

	if (basic == EXIT_REASON_EXCEPTION_NMI) {
		intr_info = vmx_get_intr_info(vcpu);
		if (is_nmi(intr_info))
			return KVMETER_REASON(nmi);
		if (is_page_fault(intr_info))
			return KVMETER_REASON(page_fault);
		return KVMETER_REASON(exception);
	}

	if (basic >= ARRAY_SIZE(vmx_kvmeter_reasons))
		return vmx_kvmeter_newer_reason(basic);

	/* An ordinary reason gets here if it came with a flag, e.g. bus lock. */
	basic = array_index_nospec(basic, ARRAY_SIZE(vmx_kvmeter_reasons));
	return vmx_kvmeter_reasons[basic] ? : KVMETER_REASON(other);
}

static __always_inline unsigned long vmx_kvmeter_reason(struct kvm_vcpu *vcpu)
{
	unsigned long full = vmx_kvmeter_raw_reason(vcpu).full;
	unsigned long reason;

	if (likely(full < ARRAY_SIZE(vmx_kvmeter_reasons))) {
		full = array_index_nospec(full, ARRAY_SIZE(vmx_kvmeter_reasons));
		reason = vmx_kvmeter_reasons[full];
		if (likely(reason))
			return reason;
	}
	return vmx_kvmeter_decode_reason(vcpu);
}

#endif /* __KVM_X86_VMX_KVMETER_EXITS_H */
