/* SPDX-License-Identifier: GPL-2.0 */
/* SVM exit codes, in vendor-neutral terms.  For svm.c alone. */
#ifndef __KVM_X86_SVM_KVMETER_EXITS_H
#define __KVM_X86_SVM_KVMETER_EXITS_H

#include "kvmeter/exits.h"
#include "kvmeter_compat.h"
#include "svm.h"

/* The details are bits of EXITINFO1. */
static const struct kvmeter_code svm_kvmeter_codes[KVMETER_NR_CODES] = {
	/* KVM marks MMIO with reserved bits, as it does in EPT. */
	KVMETER_SPLIT_CODE(SVM_EXIT_NPF, PFERR_RSVD_MASK, tdp_fault, tdp_misconfig),
	KVMETER_SPLIT_CODE(SVM_EXIT_MSR, 1, msr_read, msr_write),
	KVMETER_CODE(SVM_EXIT_READ_CR3, cr3_read),
	KVMETER_CODE(SVM_EXIT_READ_CR4, cr4_read),
	KVMETER_CODE(SVM_EXIT_READ_CR8, cr8_read),
	KVMETER_CODE(SVM_EXIT_WRITE_CR0, cr0_write),
	KVMETER_CODE(SVM_EXIT_WRITE_CR3, cr3_write),
	KVMETER_CODE(SVM_EXIT_WRITE_CR4, cr4_write),
	KVMETER_CODE(SVM_EXIT_WRITE_CR8, cr8_write),
	KVMETER_CODE(SVM_EXIT_EXCP_BASE + PF_VECTOR, page_fault),
	KVMETER_CODE(SVM_EXIT_INTR, external_interrupt),
	KVMETER_CODE(SVM_EXIT_NMI, nmi),
	KVMETER_CODE(SVM_EXIT_SMI, smi),
	KVMETER_CODE(SVM_EXIT_INIT, init_sipi),
	KVMETER_CODE(SVM_EXIT_VINTR, interrupt_window),
	KVMETER_CODE(SVM_EXIT_CR0_SEL_WRITE, cr0_write),
	KVMETER_CODE(SVM_EXIT_RDTSC, rdtsc),
	KVMETER_CODE(SVM_EXIT_RDPMC, rdpmc),
	KVMETER_CODE(SVM_EXIT_CPUID, cpuid),
	KVMETER_CODE(SVM_EXIT_RSM, rsm),
	KVMETER_CODE(SVM_EXIT_IRET, nmi_window),
	KVMETER_CODE(SVM_EXIT_INVD, invd),
	KVMETER_CODE(SVM_EXIT_PAUSE, pause),
	KVMETER_CODE(SVM_EXIT_HLT, hlt),
	KVMETER_CODE(SVM_EXIT_INVLPG, invlpg),
	KVMETER_CODE(SVM_EXIT_INVLPGA, nested_insn),
	KVMETER_CODE(SVM_EXIT_IOIO, io),
	KVMETER_CODE(SVM_EXIT_TASK_SWITCH, task_switch),
	KVMETER_CODE(SVM_EXIT_SHUTDOWN, shutdown),
	KVMETER_CODE(SVM_EXIT_VMRUN, nested_entry),
	KVMETER_CODE(SVM_EXIT_VMMCALL, hypercall),
	KVMETER_CODE(SVM_EXIT_VMLOAD, nested_insn),
	KVMETER_CODE(SVM_EXIT_VMSAVE, nested_insn),
	KVMETER_CODE(SVM_EXIT_STGI, nested_insn),
	KVMETER_CODE(SVM_EXIT_CLGI, nested_insn),
	KVMETER_CODE(SVM_EXIT_SKINIT, nested_insn),
	KVMETER_CODE(SVM_EXIT_RDTSCP, rdtsc),
	KVMETER_CODE(SVM_EXIT_ICEBP, exception),
	KVMETER_CODE(SVM_EXIT_WBINVD, wbinvd),
	KVMETER_CODE(SVM_EXIT_MONITOR, monitor),
	KVMETER_CODE(SVM_EXIT_MWAIT, mwait),
	KVMETER_CODE(SVM_EXIT_MWAIT_COND, mwait),
	KVMETER_CODE(SVM_EXIT_XSETBV, xsetbv),
	KVMETER_CODE(SVM_EXIT_EFER_WRITE_TRAP, msr_write),
	KVMETER_CODE(SVM_EXIT_CR0_WRITE_TRAP, cr0_write),
	KVMETER_CODE(SVM_EXIT_CR4_WRITE_TRAP, cr4_write),
	KVMETER_CODE(SVM_EXIT_CR8_WRITE_TRAP, cr8_write),
	KVMETER_CODE(SVM_EXIT_INVPCID, invpcid),
};

/* Some hypervisors leave out the upper half of a negative code. */
static __always_inline u32 svm_kvmeter_code(struct vcpu_svm *svm)
{
	return svm->vmcb->control.exit_code;
}

static __always_inline bool svm_kvmeter_is_in_table(u32 code)
{
	return svm_kvmeter_codes[(u8)code].code == code;
}

static __always_inline unsigned long svm_kvmeter_look_up(struct vcpu_svm *svm, u32 code)
{
	bool detail = svm->vmcb->control.exit_info_1 & svm_kvmeter_codes[(u8)code].detail;

	return svm_kvmeter_codes[(u8)code].reason[detail];
}

/* AVIC has one exit code for what APICv has three. */
static enum kvmeter_reason svm_kvmeter_avic_reason(struct vcpu_svm *svm)
{
	u32 offset = svm->vmcb->control.exit_info_1 & AVIC_UNACCEL_ACCESS_OFFSET_MASK;

	if (offset == APIC_EOI)
		return KVMETER_REASON(apic_eoi);

	return is_avic_unaccelerated_access_trap(offset) ?
	       KVMETER_REASON(apic_write) : KVMETER_REASON(apic_access);
}

static noinline unsigned long svm_kvmeter_decode_reason(struct vcpu_svm *svm)
{
	u32 code = svm_kvmeter_code(svm);

	if (svm_kvmeter_is_in_table(code))
		return svm_kvmeter_look_up(svm, code);

	switch (code) {
	case SVM_EXIT_READ_CR0:
		/* NPF has its place in the table. */
		return KVMETER_REASON(cr0_read);
	case SVM_EXIT_READ_DR0 ... SVM_EXIT_WRITE_DR7:
		return KVMETER_REASON(dr_access);
	case SVM_EXIT_EXCP_BASE ... SVM_EXIT_LAST_EXCP:
		return KVMETER_REASON(exception);
	case SVM_EXIT_IDTR_READ ... SVM_EXIT_TR_WRITE:
		return KVMETER_REASON(descriptor_table);
	case SVM_EXIT_AVIC_INCOMPLETE_IPI:
		return KVMETER_REASON(apic_write);
	case SVM_EXIT_AVIC_UNACCELERATED_ACCESS:
		return svm_kvmeter_avic_reason(svm);
	case SVM_EXIT_VMGEXIT:
		return KVMETER_REASON(vmgexit);
	case (u32)SVM_EXIT_ERR:
		return KVMETER_REASON(entry_failed);
	default:
		return svm_kvmeter_newer_reason(code);
	}
}

static noinline unsigned long svm_kvmeter_uncommon_exit(struct vcpu_svm *svm)
{
	unsigned long reason = svm_kvmeter_decode_reason(svm);

	if (reason == KVMETER_REASON(bus_lock))
		++svm->vcpu.stat.bus_lock_exits;

	return reason;
}

/* Call once for each exit, as this counts bus locks. */
static __always_inline unsigned long svm_kvmeter_reason(struct vcpu_svm *svm)
{
	u32 code = svm_kvmeter_code(svm);

	if (likely(svm_kvmeter_is_in_table(code)))
		return svm_kvmeter_look_up(svm, code);

	return svm_kvmeter_uncommon_exit(svm);
}

#endif /* __KVM_X86_SVM_KVMETER_EXITS_H */
