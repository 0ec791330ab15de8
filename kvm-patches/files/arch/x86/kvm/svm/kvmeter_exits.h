/* SPDX-License-Identifier: GPL-2.0 */
/* SVM exit codes, in vendor-neutral terms.  For svm.c alone. */
#ifndef __KVM_X86_SVM_KVMETER_EXITS_H
#define __KVM_X86_SVM_KVMETER_EXITS_H

#include <linux/nospec.h>

#include "kvmeter/exits.h"
#include "kvmeter_compat.h"
#include "svm.h"

/* The dense, low exit codes that decide a reason by themselves. */
static const u8 svm_kvmeter_reasons[] = {
	[SVM_EXIT_READ_CR0]			= KVMETER_REASON(cr0_read),
	[SVM_EXIT_READ_CR3]			= KVMETER_REASON(cr3_read),
	[SVM_EXIT_READ_CR4]			= KVMETER_REASON(cr4_read),
	[SVM_EXIT_READ_CR8]			= KVMETER_REASON(cr8_read),
	[SVM_EXIT_WRITE_CR0]			= KVMETER_REASON(cr0_write),
	[SVM_EXIT_WRITE_CR3]			= KVMETER_REASON(cr3_write),
	[SVM_EXIT_WRITE_CR4]			= KVMETER_REASON(cr4_write),
	[SVM_EXIT_WRITE_CR8]			= KVMETER_REASON(cr8_write),
	[SVM_EXIT_EXCP_BASE + PF_VECTOR]	= KVMETER_REASON(page_fault),
	[SVM_EXIT_INTR]				= KVMETER_REASON(external_interrupt),
	[SVM_EXIT_NMI]				= KVMETER_REASON(nmi),
	[SVM_EXIT_SMI]				= KVMETER_REASON(smi),
	[SVM_EXIT_INIT]				= KVMETER_REASON(init_sipi),
	[SVM_EXIT_VINTR]			= KVMETER_REASON(interrupt_window),
	[SVM_EXIT_CR0_SEL_WRITE]		= KVMETER_REASON(cr0_write),
	[SVM_EXIT_RDTSC]			= KVMETER_REASON(rdtsc),
	[SVM_EXIT_RDPMC]			= KVMETER_REASON(rdpmc),
	[SVM_EXIT_CPUID]			= KVMETER_REASON(cpuid),
	[SVM_EXIT_RSM]				= KVMETER_REASON(rsm),
	[SVM_EXIT_IRET]				= KVMETER_REASON(nmi_window),
	[SVM_EXIT_INVD]				= KVMETER_REASON(invd),
	[SVM_EXIT_PAUSE]			= KVMETER_REASON(pause),
	[SVM_EXIT_HLT]				= KVMETER_REASON(hlt),
	[SVM_EXIT_INVLPG]			= KVMETER_REASON(invlpg),
	[SVM_EXIT_INVLPGA]			= KVMETER_REASON(nested_insn),
	[SVM_EXIT_IOIO]				= KVMETER_REASON(io),
	[SVM_EXIT_TASK_SWITCH]			= KVMETER_REASON(task_switch),
	[SVM_EXIT_SHUTDOWN]			= KVMETER_REASON(shutdown),
	[SVM_EXIT_VMRUN]			= KVMETER_REASON(nested_entry),
	[SVM_EXIT_VMMCALL]			= KVMETER_REASON(hypercall),
	[SVM_EXIT_VMLOAD]			= KVMETER_REASON(nested_insn),
	[SVM_EXIT_VMSAVE]			= KVMETER_REASON(nested_insn),
	[SVM_EXIT_STGI]				= KVMETER_REASON(nested_insn),
	[SVM_EXIT_CLGI]				= KVMETER_REASON(nested_insn),
	[SVM_EXIT_SKINIT]			= KVMETER_REASON(nested_insn),
	[SVM_EXIT_RDTSCP]			= KVMETER_REASON(rdtsc),
	[SVM_EXIT_WBINVD]			= KVMETER_REASON(wbinvd),
	[SVM_EXIT_MONITOR]			= KVMETER_REASON(monitor),
	[SVM_EXIT_MWAIT]			= KVMETER_REASON(mwait),
	[SVM_EXIT_MWAIT_COND]			= KVMETER_REASON(mwait),
	[SVM_EXIT_XSETBV]			= KVMETER_REASON(xsetbv),
	[SVM_EXIT_EFER_WRITE_TRAP]		= KVMETER_REASON(msr_write),
	[SVM_EXIT_CR0_WRITE_TRAP]		= KVMETER_REASON(cr0_write),
	[SVM_EXIT_CR4_WRITE_TRAP]		= KVMETER_REASON(cr4_write),
	[SVM_EXIT_CR8_WRITE_TRAP]		= KVMETER_REASON(cr8_write),
	[SVM_EXIT_INVPCID]			= KVMETER_REASON(invpcid),
};

static __always_inline unsigned long svm_kvmeter_reason(struct vcpu_svm *svm)
{
	struct vmcb_control_area *control = &svm->vmcb->control;
	/* Some hypervisors leave out the upper half of a negative code. */
	unsigned long code = (u32)control->exit_code;

	if (likely(code < ARRAY_SIZE(svm_kvmeter_reasons))) {
		code = array_index_nospec(code, ARRAY_SIZE(svm_kvmeter_reasons));
		if (likely(svm_kvmeter_reasons[code]))
			return svm_kvmeter_reasons[code];
	}

	switch (code) {
	case SVM_EXIT_MSR:
		return control->exit_info_1 ? KVMETER_REASON(msr_write) :
					      KVMETER_REASON(msr_read);
	case SVM_EXIT_NPF:
		/* KVM marks MMIO with reserved bits, as it does in EPT. */
		return control->exit_info_1 & PFERR_RSVD_MASK ?
		       KVMETER_REASON(tdp_misconfig) : KVMETER_REASON(tdp_fault);
	case SVM_EXIT_READ_DR0 ... SVM_EXIT_WRITE_DR7:
		return KVMETER_REASON(dr_access);
	case SVM_EXIT_EXCP_BASE ... SVM_EXIT_LAST_EXCP:
		return KVMETER_REASON(exception);
	case SVM_EXIT_IDTR_READ ... SVM_EXIT_TR_WRITE:
		return KVMETER_REASON(descriptor_table);
	case SVM_EXIT_AVIC_INCOMPLETE_IPI:
		return KVMETER_REASON(apic_write);
	case SVM_EXIT_AVIC_UNACCELERATED_ACCESS:
		return KVMETER_REASON(apic_access);
	case SVM_EXIT_VMGEXIT:
		return KVMETER_REASON(vmgexit);
	case (u32)SVM_EXIT_ERR:
		return KVMETER_REASON(entry_failed);
	default:
		return svm_kvmeter_newer_reason(code);
	}
}

#endif /* __KVM_X86_SVM_KVMETER_EXITS_H */
