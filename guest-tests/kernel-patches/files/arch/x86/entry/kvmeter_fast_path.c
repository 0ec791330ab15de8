// SPDX-License-Identifier: GPL-2.0
/* The C half of the system call fast path.  See kvmeter_fast_path.h. */
#include <linux/entry-common.h>
#include <linux/randomize_kstack.h>

#include <asm/syscall.h>
#include <asm/unistd.h>

#include "kvmeter_cr3.h"
#include "kvmeter_fast_path.h"

DECLARE_STATIC_KEY_FALSE(kvmeter_force_iret);

/* These use nothing of pt_regs but their arguments. */
static __always_inline bool is_fast_call(int nr)
{
	switch (nr) {
	case __NR_read:
	case __NR_write:
	case __NR_close:
	case __NR_poll:
	case __NR_dup:
	case __NR_getpid:
	case __NR_umask:
	case __NR_getuid:
	case __NR_getppid:
		return true;
	}
	return false;
}

static __always_inline bool has_syscall_work(void)
{
	return READ_ONCE(current_thread_info()->syscall_work);
}

static __always_inline int call_and_prepare_exit(struct pt_regs *regs, int nr)
{
	unsigned long ti_work;

	local_irq_enable();
	regs->ax = x64_sys_call(regs, nr);
	local_irq_disable();
	tick_nohz_user_enter_prepare();

	/*
	 * Not exit_to_user_mode_prepare(): it would read the flags again, and
	 * could deliver a signal that has just come with part of pt_regs missing.
	 */
	ti_work = read_thread_flags();
	if (unlikely(ti_work & EXIT_TO_USER_MODE_WORK || has_syscall_work())) {
		local_irq_enable();
		return KVMETER_FAST_EXIT_WORK;
	}

	arch_exit_to_user_mode_prepare(regs, ti_work);
	lockdep_sys_exit();
	return KVMETER_FAST_DONE;
}

__visible noinstr int kvmeter_fast_syscall(struct pt_regs *regs, int nr)
{
	int left;

	if (static_branch_unlikely(&kvmeter_force_iret) ||
	    unlikely(!is_fast_call(nr) || has_syscall_work() ||
		     regs->flags & X86_EFLAGS_TF))
		return KVMETER_FAST_DECLINED;

	add_random_kstack_offset();
	kvmeter_extra_cr3_writes();
	enter_from_user_mode(regs);

	instrumentation_begin();
	left = call_and_prepare_exit(regs, nr);
	instrumentation_end();

	if (likely(left == KVMETER_FAST_DONE))
		exit_to_user_mode();
	return left;
}
