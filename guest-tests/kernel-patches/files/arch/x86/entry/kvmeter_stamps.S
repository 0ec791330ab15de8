/* SPDX-License-Identifier: GPL-2.0 */
/*
 * One-way timestamps for SYSCALL and #PF.  A process asks for them by putting
 * MAGIC in R15 and ARMED in R14.  The next entry leaves the TSC's low half in
 * R12, the return from it leaves it in R13 and clears R14, and both clobber RBX.
 *
 * Only registers are touched, so this works on the user's page tables, follows
 * the task across switches, and is not disturbed by an interrupt in between.
 */
#include "kvmeter_features.h"

#define KVMETER_STAMP_MAGIC	0x6b766d74
#define KVMETER_STAMP_ARMED	0x53544d01
#define KVMETER_STAMP_ENTERED	0x53544d02

/* Clobbers flags.  With @from_idt, the stack has an error code and an IRET frame. */
.macro KVMETER_STAMP dest:req state:req next:req from_idt=0
	ALTERNATIVE "jmp .Lend_\@", "", X86_FEATURE_KVMETER_STAMPS
	cmpq	$\state, %r14
	jne	.Lend_\@
	cmpq	$KVMETER_STAMP_MAGIC, %r15
	jne	.Lend_\@
	.if \from_idt
	testb	$3, CS-ORIG_RAX(%rsp)
	jz	.Lend_\@
	.endif
	movq	%rax, \dest
	movq	%rdx, %rbx
	lfence
	rdtsc
	lfence
	xchgq	%rax, \dest
	movq	%rbx, %rdx
	movl	$\next, %r14d
.Lend_\@:
.endm

.macro KVMETER_STAMP_ENTRY from_idt=0
	KVMETER_STAMP %r12, KVMETER_STAMP_ARMED, KVMETER_STAMP_ENTERED, \from_idt
.endm

.macro KVMETER_STAMP_EXIT
	KVMETER_STAMP %r13, KVMETER_STAMP_ENTERED, 0
.endm
