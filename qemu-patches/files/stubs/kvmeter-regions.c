/*
 * kvmeter's regions, for a QEMU without KVM on x86
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "monitor/qmp-helpers.h"

void qmp_x_query_kvmeter_regions(QDict *args, QObject **ret, Error **errp)
{
    error_setg(errp, "kvmeter needs KVM on x86");
}

void hmp_info_kvmeter_regions(Monitor *mon, const QDict *qdict)
{
    monitor_printf(mon, "kvmeter needs KVM on x86\n");
}
