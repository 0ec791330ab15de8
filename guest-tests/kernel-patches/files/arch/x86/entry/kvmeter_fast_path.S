/* SPDX-License-Identifier: GPL-2.0 */
/* The assembly half of the system call fast path.  See kvmeter_fast_path.h. */
#include "kvmeter_fast_path.h"

SYM_CODE_START_LOCAL(kvmeter_syscall_fast_path)
	UNWIND_HINT_IRET_REGS offset=8
	pushq	%rdi
	pushq	%rsi
	pushq	%rdx
	pushq	%rcx
	pushq	$-ENOSYS
	pushq	%r8
	pushq	%r9
	pushq	%r10
	pushq	%r11
	subq	$R11, %rsp
	UNWIND_HINT_REGS extra=0

	movq	%rsp, %rdi
	movslq	%eax, %rsi
	IBRS_ENTER
	UNTRAIN_RET
	CLEAR_BRANCH_HISTORY
	call	kvmeter_fast_syscall
	testl	%eax, %eax
	jnz	.Lcomplete_regs

	IBRS_EXIT
	UNWIND_HINT_REGS
	addq	$R11, %rsp
	popq	%r11
	popq	%r10
	popq	%r9
	popq	%r8
	popq	%rax
	popq	%rcx
	popq	%rdx
	popq	%rsi
	jmp	.Lsysret_with_regs_popped

.Lcomplete_regs:
	UNWIND_HINT_REGS extra=0
	movq	%r15, R15(%rsp)
	movq	%r14, R14(%rsp)
	movq	%r13, R13(%rsp)
	movq	%r12, R12(%rsp)
	movq	%rbp, RBP(%rsp)
	movq	%rbx, RBX(%rsp)
	UNWIND_HINT_REGS
	CLEAR_REGS

	movq	%rsp, %rdi
	movslq	ORIG_RAX(%rsp), %rsi
	cmpl	$KVMETER_FAST_DECLINED, %eax
	je	.Lcall_do_syscall_64
	call	kvmeter_finish_syscall
	jmp	.Lchoose_sysret_or_iret
SYM_CODE_END(kvmeter_syscall_fast_path)
