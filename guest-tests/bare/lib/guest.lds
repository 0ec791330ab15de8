/* SPDX-License-Identifier: GPL-2.0-or-later */
ENTRY(start)

PHDRS {
	code PT_LOAD FLAGS(5);
	data PT_LOAD FLAGS(6);
}

SECTIONS {
	. = 0x400000;
	.text : { *(.multiboot) *(.text*) *(.rodata*) } :code
	. = ALIGN(4096);
	.data : { *(.data*) } :data
	.bss : { *(.bss*) *(COMMON) } :data
	/DISCARD/ : { *(.note*) *(.comment) *(.eh_frame) }
}
