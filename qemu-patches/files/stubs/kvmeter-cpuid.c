/*
 * kvmeter's CPUID mask, for a QEMU without KVM on x86
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-kvmeter-cpuid.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"

KvmeterCpuidMask *qmp_x_kvmeter_set_cpuid_mask(strList *features, Error **errp)
{
    error_setg(errp, "kvmeter needs KVM on x86");
    return NULL;
}

void hmp_x_kvmeter_set_cpuid_mask(Monitor *mon, const QDict *qdict)
{
    monitor_printf(mon, "kvmeter needs KVM on x86\n");
}
