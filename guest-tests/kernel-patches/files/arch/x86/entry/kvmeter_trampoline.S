/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The work of the SYSCALL trampoline that PTI had from 4.15 to 4.19: a register
 * parked outside the task's stack, and an indirect jump to the rest of the entry
 * code.  The original also ran from a page of its own, which this does not.
 */
#include "kvmeter_features.h"

SYM_CODE_START_LOCAL(kvmeter_syscall_trampoline)
	UNWIND_HINT_END_OF_STACK
	movq	PER_CPU_VAR(cpu_tss_rw + TSS_sp0), %rsp
	pushq	%rdi
	movq	%rsp, %rdi
	movq	PER_CPU_VAR(pcpu_hot + X86_top_of_stack), %rsp

	pushq	$__USER_DS
	pushq	PER_CPU_VAR(cpu_tss_rw + TSS_sp2)
	pushq	%r11
	pushq	$__USER_CS
	pushq	%rcx

	pushq	(%rdi)
	movq	$kvmeter_syscall_landing, %rdi
	/* Like the original, this comes before the entry mitigations. */
	VALIDATE_UNRET_END
	JMP_NOSPEC rdi
SYM_CODE_END(kvmeter_syscall_trampoline)

SYM_CODE_START_LOCAL(kvmeter_syscall_landing)
	UNWIND_HINT_END_OF_STACK
	ENDBR
	popq	%rdi
	UNWIND_HINT_END_OF_STACK
	jmp	entry_SYSCALL_64_after_hwframe
SYM_CODE_END(kvmeter_syscall_landing)
