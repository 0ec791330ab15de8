// SPDX-License-Identifier: GPL-2.0
/*
 * For the Intel lab only: send every CPU an NMI at a steady rate.
 *
 * Bochs fails to exit on a host interrupt if a guest was entered with interrupts off, so a
 * guest that then spins would keep its CPU for good. An NMI does exit, after which the host
 * takes its interrupts. The source is the PIT, which the kernel has stopped using by now.
 */
#include <linux/i8253.h>
#include <linux/io.h>
#include <linux/module.h>
#include <linux/timex.h>

#include <asm/apicdef.h>
#include <asm/nmi.h>

#define BEATS_PER_SECOND	100
#define PIT_RATE_GENERATOR	0x34
#define PIT_PIN			2

#define IOAPIC_SELECT		0x00
#define IOAPIC_WINDOW		0x10
#define IOAPIC_ROUTE(pin)	(0x10 + 2 * (pin))
#define ALL_CPUS		0xff000000

static int take_beat(unsigned int type, struct pt_regs *regs)
{
	return NMI_HANDLED;
}

static void ioapic_write(void __iomem *ioapic, u32 index, u32 value)
{
	writel(index, ioapic + IOAPIC_SELECT);
	writel(value, ioapic + IOAPIC_WINDOW);
}

static int __init heartbeat_init(void)
{
	void __iomem *ioapic = ioremap(IO_APIC_DEFAULT_PHYS_BASE, PAGE_SIZE);
	u16 period = PIT_TICK_RATE / BEATS_PER_SECOND;

	if (!ioapic)
		return -ENOMEM;

	register_nmi_handler(NMI_LOCAL, take_beat, 0, "heartbeat");
	ioapic_write(ioapic, IOAPIC_ROUTE(PIT_PIN) + 1, ALL_CPUS);
	ioapic_write(ioapic, IOAPIC_ROUTE(PIT_PIN), APIC_DM_NMI);
	iounmap(ioapic);

	outb(PIT_RATE_GENERATOR, PIT_MODE);
	outb(period & 0xff, PIT_CH0);
	outb(period >> 8, PIT_CH0);
	return 0;
}
module_init(heartbeat_init);

MODULE_DESCRIPTION("Periodic NMIs that get Bochs out of a spinning guest");
MODULE_LICENSE("GPL");
