/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _ASM_X86_KVMETER_EXITS_H
#define _ASM_X86_KVMETER_EXITS_H

#include <linux/types.h>

/*
 * The reasons for a VM-Exit that VMX and SVM are both mapped to, as
 * R(reason, class).  A class groups reasons that take similar work to handle.
 * The names are ABI, through the names of the stats; the order is not.
 */
#define KVMETER_REASONS(R)		\
	R(other, other)			\
	R(entry_failed, other)		\
	R(invalid_state, other)		\
	R(shutdown, other)		\
	R(notify, other)		\
	R(bus_lock, other)		\
	R(monitor_trap, other)		\
	R(task_switch, other)		\
	R(exception, interrupt)		\
	R(external_interrupt, interrupt)	\
	R(nmi, interrupt)		\
	R(smi, interrupt)		\
	R(init_sipi, interrupt)		\
	R(interrupt_window, interrupt)	\
	R(nmi_window, interrupt)	\
	R(preemption_timer, interrupt)	\
	R(tpr_threshold, interrupt)	\
	R(apic_access, interrupt)	\
	R(apic_write, interrupt)	\
	R(apic_eoi, interrupt)		\
	R(page_fault, memory)		\
	R(tdp_fault, memory)		\
	R(tdp_misconfig, memory)	\
	R(pml_full, memory)		\
	R(cr3_read, paging)		\
	R(cr3_write, paging)		\
	R(invlpg, paging)		\
	R(invpcid, paging)		\
	R(io, io)			\
	R(hlt, idle)			\
	R(mwait, idle)			\
	R(pause, idle)			\
	R(msr_read, msr)		\
	R(msr_write, msr)		\
	R(cpuid, insn)			\
	R(hypercall, insn)		\
	R(cr0_read, insn)		\
	R(cr0_write, insn)		\
	R(cr4_read, insn)		\
	R(cr4_write, insn)		\
	R(cr8_read, insn)		\
	R(cr8_write, insn)		\
	R(dr_access, insn)		\
	R(descriptor_table, insn)	\
	R(invd, insn)			\
	R(wbinvd, insn)			\
	R(monitor, insn)		\
	R(rdpmc, insn)			\
	R(rdtsc, insn)			\
	R(rsm, insn)			\
	R(xsetbv, insn)			\
	R(vmgexit, other)		\
	R(nested_entry, nested)		\
	R(nested_insn, nested)

#define KVMETER_REASON(name)		KVMETER_REASON_##name
#define KVMETER_REASON_ENUM(name, class) KVMETER_REASON(name),

enum kvmeter_reason {
	/* Zero, so that it fills the holes in the vendors' tables. */
	KVMETER_NO_REASON,
	KVMETER_REASONS(KVMETER_REASON_ENUM)
	KVMETER_REASON_END
};

/* Readers assume that descriptors tile the stats: leave NO_REASON no slot. */
#define KVMETER_NR_REASONS	(KVMETER_REASON_END - 1)
#define KVMETER_SLOT(reason)	((reason) - 1)

#endif /* _ASM_X86_KVMETER_EXITS_H */
