/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Call a function that may fault, in ring 0 or ring 3. %gs:0 holds the stack to come back to. */
#include "layout.h"

.macro save_caller
	.irp register, rbx, rbp, r12, r13, r14, r15
	push %\register
	.endr
	pushq %gs:0
	mov %rsp, %gs:0
.endm

	.text
	.globl try_in_kernel
try_in_kernel:
	save_caller
	mov %rdi, %rax
	mov %rsi, %rdi
	call *%rax
no_fault:
	mov $NO_FAULT, %eax
back_to_caller:
	mov %gs:0, %rsp
	popq %gs:0
	.irp register, r15, r14, r13, r12, rbp, rbx
	pop %\register
	.endr
	ret

	.globl enter_user
enter_user:
	save_caller
	push $USER_DS
	push %rdx
	push $0x3002		/* IOPL 3, for markers; interrupts off */
	push $USER_CS
	push $1f
	mov %rdi, %rax
	mov %rsi, %rdi
	iretq
1:	call *%rax
	int $LEAVE_USER_VECTOR

	/* A stub of 16 bytes for each exception, and then for LEAVE_USER_VECTOR. */
	.balign 16
	.globl vector_stubs
vector_stubs:
	vector = 0
	.rept LEAVE_USER_VECTOR
	mov $vector, %eax
	jmp fault
	.balign 16
	vector = vector + 1
	.endr
	jmp no_fault

fault:
	cmpq $0, %gs:0
	jne back_to_caller
	mov %eax, %edi
	mov %rsp, %rsi
	call unexpected_fault
