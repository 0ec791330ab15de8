// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * nested-guest ROUNDS: run a tiny VM on this Linux's own KVM. It switches between two page tables
 * that map one address to different values, and stops if it ever reads the wrong one.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#define PAGE 4096
#define PRESENT_WRITABLE 3
enum { CODE_PAGE, DIRECTORY_A, DIRECTORY_B, TABLE_A, TABLE_B, VALUE_A, VALUE_B, PAGES };

/* %esi and %edi hold the two values of CR3, and each is also stored in its own page 1. */
extern const char code[], code_end[];
asm(".pushsection .rodata; .code32\n"
    "code: mov %esi, %cr3; invlpg 0x1000; cmp %esi, 0x1000; jne 1f\n"
    "xchg %esi, %edi; loop code\n"
    "1: hlt\n"
    "code_end: .code64; .popsection");

#define KVM(fd, request, argument)                              \
	({                                                      \
		int result = ioctl(fd, request, argument);      \
		if (result < 0)                                 \
			err(1, #request);                       \
		result;                                         \
	})

static void *make_memory(void)
{
	uint32_t (*pages)[PAGE / 4] = mmap(NULL, PAGES * PAGE, PROT_READ | PROT_WRITE,
					   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (pages == MAP_FAILED)
		err(1, "mmap");
	memcpy(pages[CODE_PAGE], code, code_end - code);
	for (int side = 0; side < 2; side++) {
		pages[DIRECTORY_A + side][0] = (TABLE_A + side) * PAGE | PRESENT_WRITABLE;
		pages[TABLE_A + side][0] = CODE_PAGE * PAGE | PRESENT_WRITABLE;
		pages[TABLE_A + side][1] = (VALUE_A + side) * PAGE | PRESENT_WRITABLE;
		pages[VALUE_A + side][0] = (DIRECTORY_A + side) * PAGE;
	}
	return pages;
}

static void enter_paged_mode(int vcpu)
{
	struct kvm_segment flat = { .limit = ~0u, .present = 1, .db = 1, .s = 1, .g = 1 };
	struct kvm_sregs sregs;

	KVM(vcpu, KVM_GET_SREGS, &sregs);
	flat.selector = 8;
	flat.type = 11;
	sregs.cs = flat;
	flat.selector = 16;
	flat.type = 3;
	sregs.ds = sregs.es = sregs.ss = flat;
	sregs.cr0 = 0x80000031;
	sregs.cr3 = DIRECTORY_A * PAGE;
	KVM(vcpu, KVM_SET_SREGS, &sregs);
}

int main(int argc, char **argv)
{
	struct kvm_userspace_memory_region slot = { .memory_size = PAGES * PAGE };
	struct kvm_regs regs = { .rflags = 2, .rsi = DIRECTORY_A * PAGE, .rdi = DIRECTORY_B * PAGE };
	int kvm = open("/dev/kvm", O_RDWR), vm, vcpu;

	if (argc != 2 || atoi(argv[1]) < 1)
		errx(2, "usage: nested-guest ROUNDS");
	if (kvm < 0)
		err(1, "/dev/kvm");
	vm = KVM(kvm, KVM_CREATE_VM, 0);
	slot.userspace_addr = (uintptr_t)make_memory();
	KVM(vm, KVM_SET_USER_MEMORY_REGION, &slot);
	vcpu = KVM(vm, KVM_CREATE_VCPU, 0);
	enter_paged_mode(vcpu);
	regs.rcx = atoi(argv[1]);
	KVM(vcpu, KVM_SET_REGS, &regs);
	KVM(vcpu, KVM_RUN, 0);
	KVM(vcpu, KVM_GET_REGS, &regs);
	if (regs.rcx)
		errx(1, "the nested guest went wrong with %llu rounds left", regs.rcx);
	return 0;
}
