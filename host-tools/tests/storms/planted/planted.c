// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Storms of exits in a guest's kernel. Writing N to the parameter "rounds" runs N rounds, and
 * tests/planted.py lists what one round makes. Some storms are in this module, and the others
 * are in functions of the kernel that a boot does not call.
 */
#include <linux/io.h>
#include <linux/module.h>
#include <linux/sched.h>
#include <asm/msr.h>

/* QEMU's pc-testdev has this port, and the HPET's counter is harmless to read. */
#define PORT		0xe4
#define HPET_COUNTER	0xfed000f0

#define STORM(name, exits, ...)						\
	static noinline __noclone void name(void __iomem *counter)	\
	{								\
		for (int i = 0; i < (exits); i++) {			\
			__VA_ARGS__;					\
		}							\
		/* So that no two of these are merged. */		\
		asm volatile("# " #name);				\
	}

STORM(planted_cpuid, 13, u32 leaf = 0; asm volatile("cpuid" : "+a"(leaf) : : "ebx", "ecx", "edx"))
STORM(planted_port, 3, outb(0, PORT))
STORM(planted_msr, 11, __rdmsr(MSR_IA32_MCG_CAP))
STORM(planted_mmio, 2, readl(counter))
STORM(planted_cr3, 7, native_write_cr3(__native_read_cr3()))
STORM(call_ioread16be, 5, ioread16be(ioport_map(PORT, 2)))
STORM(call_ioread32be, 4, ioread32be(counter))
STORM(call_rdmsr_safe_regs, 8, u32 registers[8] = { 0, MSR_IA32_MCG_CAP }; rdmsr_safe_regs(registers))

static int run_rounds(const char *text, const struct kernel_param *parameter)
{
	void __iomem *counter;
	unsigned int rounds;

	if (kstrtouint(text, 0, &rounds))
		return -EINVAL;
	counter = ioremap(HPET_COUNTER, 4);
	if (!counter)
		return -ENOMEM;
	while (rounds--) {
		planted_cpuid(counter);
		planted_port(counter);
		planted_msr(counter);
		planted_mmio(counter);
		preempt_disable();
		planted_cr3(counter);
		preempt_enable();
		call_ioread16be(counter);
		call_ioread32be(counter);
		call_rdmsr_safe_regs(counter);
		cond_resched();
	}
	iounmap(counter);
	return 0;
}

static const struct kernel_param_ops operations = { .set = run_rounds };
module_param_cb(rounds, &operations, NULL, 0200);

MODULE_DESCRIPTION("Storms of exits, for kvmeter's tests");
MODULE_LICENSE("GPL");
