# SPDX-License-Identifier: GPL-2.0-or-later
CFLAGS := -std=gnu11 -O2 -Wall -Wextra -Werror -ffreestanding -fno-pic -fno-pie \
	-fno-stack-protector -fcf-protection=none -fno-asynchronous-unwind-tables \
	-fno-delete-null-pointer-checks -Wno-array-bounds -mno-red-zone -mgeneral-regs-only -Ilib -I..
objects = $(patsubst %,%.o,$(basename $(wildcard $(1)/*.c $(1)/*.S)))
RUNTIME := $(call objects,lib)
HEADERS := $(wildcard */*.h ../*.h)
LINK = $(LD) -nostdlib -z noexecstack -T lib/guest.lds -o $@ $(filter %.o,$^)

all: $(patsubst %.c,%.flat,$(wildcard *.c)) entry.flat pae.flat

pae.elf: pae.o lib/guest.lds
	$(LINK)

entry.elf: $(call objects,entry) $(RUNTIME) lib/guest.lds
	$(LINK)

%.o: %.c $(HEADERS)
	$(CC) $(CFLAGS) -c -o $@ $<

%.o: %.S $(HEADERS)
	$(CC) $(CFLAGS) -c -o $@ $<

%.elf: %.o $(RUNTIME) lib/guest.lds
	$(LINK)

# QEMU's Multiboot loader takes only a 32-bit container.
%.flat: %.elf
	objcopy -O elf32-i386 $< $@

.SECONDARY:
