/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A 32-bit guest with PAE paging, where a CR3 write also loads the PDPTEs. Writes CR3 1 + 53 times. */

#define MULTIBOOT_MAGIC 0x1badb002
#define EXIT_PORT 0xf4

	.section .multiboot, "a"
	.long MULTIBOOT_MAGIC, 0, -MULTIBOOT_MAGIC

	.text
	.code32
	.globl start
start:
	mov $0x20, %eax		/* PAE */
	mov %eax, %cr4
	mov $pdpt, %ebx
	mov %ebx, %cr3
	mov $0x80000031, %eax	/* PG, NE, ET, PE */
	mov %eax, %cr0

	/* There is no IDT, so a fault would reset the machine. */
	mov $53, %ecx
1:	mov %ebx, %cr3
	loop 1b

	xor %al, %al
	out %al, $EXIT_PORT
2:	hlt
	jmp 2b

	.data
	.balign 4096
directory:			/* the first 8 MiB, in large pages */
	.quad 0x000083, 0x200083, 0x400083, 0x600083
	.balign 4096
pdpt:
	.long directory + 1, 0
	.quad 0, 0, 0
