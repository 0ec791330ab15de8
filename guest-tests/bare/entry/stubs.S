/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The kernel's side of each case, with nothing in it but what the case is about. */
#include "layout.h"

#define PTE_PRESENT 1
#define MSR_X2APIC_EOI 0x80b

/* Clobbers %rax and %rdx, as the faulting code expects. */
.macro stamp where
	lfence
	rdtsc
	lfence
	mov %eax, \where
	mov %edx, \where + 4
.endm

.macro function name
	.balign 64
	.globl \name
\name:
.endm

	.text
function return_by_sysret
	sysretq

/* Builds its frame on the user's stack, which has no red zone. */
function return_by_iret
	mov %rsp, %rax
	push $USER_DS
	push %rax
	push %r11
	push $USER_CS
	push %rcx
	iretq

function return_from_interrupt
	iretq

function end_interrupt
	mov $MSR_X2APIC_EOI, %ecx
	xor %eax, %eax
	xor %edx, %edx
	wrmsr
	iretq

/* The nested guests change no register, so %rdx keeps the stack pointer across their run. */
function vmx_launch
	mov %rsp, %rdx
	vmlaunch
	ud2

function vmx_resume
	mov %rsp, %rdx
	vmresume
	ud2

function vmx_exit
	mov %rdx, %rsp
	ret

/* Nothing moves their RIP on, so each entry leads to the same exit. */
function vmx_guest
	vmcall

function svm_guest
	vmmcall

function switch_page_tables
	mov pti_kernel_cr3, %rax
	mov %rax, %cr3
	mov pti_user_cr3, %rax
	mov %rax, %cr3
	sysretq

function map_page
	orb $PTE_PRESENT, fault_page_table
	add $8, %rsp
	iretq

function map_page_with_stamps
	stamp fault_entered
	orb $PTE_PRESENT, fault_page_table
	add $8, %rsp
	stamp fault_leaving
	iretq

/* Make the faulting page absent again, and point it at the frame in %rdi. */
function unmap_page
	mov %rdi, fault_page_table
	invlpg (%rsi)
	sysretq
