/*
 * kvmeter's traps and timing
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef I386_KVMETER_H
#define I386_KVMETER_H

#include "qapi/qapi-types-kvmeter.h"

void kvmeter_class_init(ObjectClass *accel);

/* What the -accel properties ask for */
const KvmeterSettings *kvmeter_command_line(void);

/* These two run on the vCPU's thread */
int kvmeter_init_vcpu(CPUState *cs);
void kvmeter_leave_exit_untimed(CPUState *cs);

#endif
