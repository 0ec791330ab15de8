/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Constants that C and assembly share. */
#ifndef LAYOUT_H
#define LAYOUT_H

#define MAX_CPUS 8
#define STACK_SIZE 16384
#define AP_START_PAGE 0x8

/* In the order that SYSCALL and SYSRET require. */
#define KERNEL_CS 0x08
#define KERNEL_DS 0x10
#define KERNEL_CS32 0x18
#define USER_DS 0x23
#define USER_CS 0x2b
#define FIRST_TSS 0x30

#define LEAVE_USER_VECTOR 0x20
#define NO_FAULT (-1)

#endif
