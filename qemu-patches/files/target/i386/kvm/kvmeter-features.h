/*
 * The CPUID features that kvmeter can mask
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#ifndef I386_KVMETER_FEATURES_H
#define I386_KVMETER_FEATURES_H

#include "qapi/qapi-types-kvmeter-cpuid.h"
#include "kvmeter-abi.h"

/* A set of features, a bit for each row of the table in kvmeter-features.c */
typedef uint32_t KvmeterFeatures;

KvmeterFeatures kvmeter_features_in(const struct kvmeter_cpuid *cpuid);
void kvmeter_features_clear(struct kvmeter_cpuid *cpuid, KvmeterFeatures set);

/* Parse @names into a mask for a CPU model that has the features @model */
bool kvmeter_features_parse(const strList *names, KvmeterFeatures model,
                            KvmeterFeatures *mask, Error **errp);

strList *kvmeter_features_names(KvmeterFeatures set);
strList *kvmeter_features_warnings(KvmeterFeatures mask, KvmeterFeatures model);
KvmeterCpuidFeatureList *kvmeter_features_describe(KvmeterFeatures model);

#endif
