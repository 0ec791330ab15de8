# SPDX-License-Identifier: GPL-2.0-or-later
CFLAGS := -std=gnu11 -O2 -Wall -Wextra -Werror -ffreestanding -fno-pic -fno-pie \
	-fno-stack-protector -fcf-protection=none -fno-asynchronous-unwind-tables \
	-fno-delete-null-pointer-checks -Wno-array-bounds -mno-red-zone -mgeneral-regs-only -Ilib -I..
RUNTIME := $(patsubst %,%.o,$(basename $(wildcard lib/*.c lib/*.S)))
HEADERS := $(wildcard lib/*.h ../*.h)

all: $(patsubst %.c,%.flat,$(wildcard *.c))

%.o: %.c $(HEADERS)
	$(CC) $(CFLAGS) -c -o $@ $<

%.o: %.S $(HEADERS)
	$(CC) $(CFLAGS) -c -o $@ $<

%.elf: %.o $(RUNTIME) lib/guest.lds
	$(LD) -nostdlib -z noexecstack -T lib/guest.lds -o $@ $(filter %.o,$^)

# QEMU's Multiboot loader takes only a 32-bit container.
%.flat: %.elf
	objcopy -O elf32-i386 $< $@

.SECONDARY:
