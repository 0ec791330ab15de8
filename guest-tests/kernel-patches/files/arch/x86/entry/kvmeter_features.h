/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Switches in the entry code.  They are alternatives, fixed at boot, because
 * live patching takes an INT3, which is fatal on the user's stack or CR3.
 */
#ifndef _X86_ENTRY_KVMETER_FEATURES_H
#define _X86_ENTRY_KVMETER_FEATURES_H

/*
 * Word 2 is Transmeta's, so it is empty on every 64-bit CPU.  The bits stay out
 * of cpufeatures.h so that applying the series does not rebuild the whole tree.
 */
#define X86_FEATURE_KVMETER_STAMPS	(2 * 32 + 29)
#define X86_FEATURE_KVMETER_TRAMPOLINE	(2 * 32 + 30)
#define X86_FEATURE_KVMETER_FAST_PATH	(2 * 32 + 31)

#endif
