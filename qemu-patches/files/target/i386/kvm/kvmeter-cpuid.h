/*
 * kvmeter's CPUID mask
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef I386_KVMETER_CPUID_H
#define I386_KVMETER_CPUID_H

#include "qapi/qapi-types-kvmeter-cpuid.h"

struct kvm_cpuid2;

void kvmeter_cpuid_class_init(ObjectClass *accel);

/*
 * Call with the table that is about to go to KVM_SET_CPUID2.  Returns a
 * negative errno, or 1 if the vCPU was parked and may have been masked: its
 * feature MSRs are set already, and KVM would refuse unmasked values.
 */
int kvmeter_cpuid_init_vcpu(CPUState *cs, struct kvm_cpuid2 *table);

/* Give the effective mask to a vCPU that KVM has in its reset state */
int kvmeter_cpuid_sync(CPUState *cs, Error **errp);

KvmeterCpuidMask *kvmeter_cpuid_query(void);
void kvmeter_cpuid_print(Monitor *mon, const KvmeterCpuidMask *mask);

/* Differs between two readings of the counters that are not comparable */
uint64_t kvmeter_epoch(void);

#endif
