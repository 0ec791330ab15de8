/*
 * The CPUID features that kvmeter can mask
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/util.h"
#include "kvmeter-features.h"

/* KVM reserves the feature's CR4 bit, or makes its instruction #UD */
#define ENFORCED    1
#define PROTECTION  2

typedef struct Feature {
    const char *name;
    int word;
    int bit;
    int flags;
    /* Another feature that offers the guest the same control */
    const char *twin;
    /* What Linux goes on doing without the feature, and what does stop it */
    const char *persists;
} Feature;

#define VERW_PERSISTS \
    "runs VERW on a CPU that it takes to be affected; to stop that, boot it " \
    "with mds=off tsx_async_abort=off mmio_stale_data=off " \
    "reg_file_data_sampling=off"
#define EIBRS_PERSISTS \
    "uses enhanced or automatic IBRS if the CPU has it; to stop that, boot " \
    "it with spectre_v2=off"

static const Feature features[] = {
    { "pcid", KVMETER_LEAF_1_ECX, 17, ENFORCED },
    { "invpcid", KVMETER_LEAF_7_EBX, 10, ENFORCED },
    { "smep", KVMETER_LEAF_7_EBX, 7, ENFORCED | PROTECTION },
    { "smap", KVMETER_LEAF_7_EBX, 20, ENFORCED | PROTECTION },
    { "fsgsbase", KVMETER_LEAF_7_EBX, 0, ENFORCED },
    { "umip", KVMETER_LEAF_7_ECX, 2, ENFORCED | PROTECTION },
    { "pku", KVMETER_LEAF_7_ECX, 3, ENFORCED | PROTECTION },
    { "erms", KVMETER_LEAF_7_EBX, 9 },
    { "fsrm", KVMETER_LEAF_7_EDX, 4 },
    { "md-clear", KVMETER_LEAF_7_EDX, 10, PROTECTION, NULL, VERW_PERSISTS },
    { "flush-l1d", KVMETER_LEAF_7_EDX, 28, PROTECTION },
    { "spec-ctrl", KVMETER_LEAF_7_EDX, 26, PROTECTION, "ibrs", EIBRS_PERSISTS },
    { "stibp", KVMETER_LEAF_7_EDX, 27, PROTECTION, "amd-stibp" },
    { "ssbd", KVMETER_LEAF_7_EDX, 31, PROTECTION, "amd-ssbd" },
    { "ibpb", KVMETER_LEAF_80000008_EBX, 12, PROTECTION, "spec-ctrl" },
    { "ibrs", KVMETER_LEAF_80000008_EBX, 14, PROTECTION, "spec-ctrl",
      EIBRS_PERSISTS },
    { "amd-stibp", KVMETER_LEAF_80000008_EBX, 15, PROTECTION, "stibp" },
    { "amd-ssbd", KVMETER_LEAF_80000008_EBX, 24, PROTECTION, "ssbd" },
    { "virt-ssbd", KVMETER_LEAF_80000008_EBX, 25, PROTECTION, "amd-ssbd" },
};

static const char *const aliases[][2] = {
    { "enhanced-rep-movsb", "erms" },
    { "fast-short-rep-mov", "fsrm" },
    { "l1d-flush", "flush-l1d" },
    { "ibrs-ibpb", "spec-ctrl" },
    { "intel-stibp", "stibp" },
    { "spec-ctrl-ssbd", "ssbd" },
    { "amd-ibpb", "ibpb" },
    { "amd-ibrs", "ibrs" },
};

static const char *const needed_to_boot[] = {
    "cmov", "cx8", "fpu", "fxsr", "lm", "msr", "pae", "pse", "sse", "sse2",
    "syscall", NULL
};

static KvmeterFeatures find(const char *name)
{
    for (int i = 0; i < ARRAY_SIZE(aliases); i++) {
        if (!g_strcmp0(name, aliases[i][0])) {
            name = aliases[i][1];
        }
    }
    for (int i = 0; i < ARRAY_SIZE(features); i++) {
        if (!g_strcmp0(name, features[i].name)) {
            return BIT(i);
        }
    }
    return 0;
}

KvmeterFeatures kvmeter_features_in(const struct kvmeter_cpuid *cpuid)
{
    KvmeterFeatures set = 0;

    for (int i = 0; i < ARRAY_SIZE(features); i++) {
        if (cpuid->words[features[i].word] & BIT(features[i].bit)) {
            set |= BIT(i);
        }
    }
    return set;
}

void kvmeter_features_clear(struct kvmeter_cpuid *cpuid, KvmeterFeatures set)
{
    for (int i = 0; i < ARRAY_SIZE(features); i++) {
        if (set & BIT(i)) {
            cpuid->words[features[i].word] &= ~BIT(features[i].bit);
        }
    }
}

static void refuse(const char *name, Error **errp)
{
    g_autoptr(GString) known = g_string_new(NULL);

    if (g_strv_contains(needed_to_boot, name)) {
        error_setg(errp, "cannot mask %s: a 64-bit guest needs it to boot",
                   name);
    } else if (g_str_equal(name, "pge")) {
        error_setg(errp, "cannot mask pge: that would do nothing, as KVM lets "
                   "the guest set CR4.PGE regardless, and 64-bit Linux does");
    } else {
        for (int i = 0; i < ARRAY_SIZE(features); i++) {
            g_string_append_printf(known, " %s", features[i].name);
        }
        error_setg(errp, "cannot mask '%s': choose from%s", name, known->str);
    }
}

bool kvmeter_features_parse(const strList *names, KvmeterFeatures model,
                            KvmeterFeatures *mask, Error **errp)
{
    *mask = 0;
    for (; names; names = names->next) {
        g_autofree char *name = g_ascii_strdown(names->value, -1);
        KvmeterFeatures feature = find(g_strdelimit(name, "_ ", '-'));

        if (!feature) {
            refuse(name, errp);
            return false;
        }
        if (!(model & feature)) {
            error_setg(errp, "cannot mask %s: that would do nothing, as the "
                       "guest's CPU model lacks it", name);
            return false;
        }
        *mask |= feature;
    }

    /* No processor has FSRM without ERMS, and Linux has relied on that */
    if (*mask & find("erms")) {
        *mask |= model & find("fsrm");
    }
    return true;
}

strList *kvmeter_features_names(KvmeterFeatures set)
{
    strList *names = NULL, **tail = &names;

    for (int i = 0; i < ARRAY_SIZE(features); i++) {
        if (set & BIT(i)) {
            QAPI_LIST_APPEND(tail, g_strdup(features[i].name));
        }
    }
    return names;
}

strList *kvmeter_features_warnings(KvmeterFeatures mask, KvmeterFeatures model)
{
    strList *warnings = NULL, **tail = &warnings;

    for (int i = 0; i < ARRAY_SIZE(features); i++) {
        const Feature *feature = &features[i];

        if (!(mask & BIT(i)) || !(feature->flags & PROTECTION)) {
            continue;
        }
        QAPI_LIST_APPEND(tail, g_strdup_printf(
            "masking %s takes a protection away from the guest",
            feature->name));
        if (find(feature->twin) & model & ~mask) {
            QAPI_LIST_APPEND(tail, g_strdup_printf(
                "the guest can still reach the control of %s through %s",
                feature->name, feature->twin));
        }
        if (feature->persists) {
            QAPI_LIST_APPEND(tail, g_strdup_printf(
                "without %s, Linux still %s", feature->name,
                feature->persists));
        }
    }
    return warnings;
}

KvmeterCpuidFeatureList *kvmeter_features_describe(KvmeterFeatures model)
{
    KvmeterCpuidFeatureList *list = NULL, **tail = &list;

    for (int i = 0; i < ARRAY_SIZE(features); i++) {
        KvmeterCpuidFeature *info = g_new0(KvmeterCpuidFeature, 1);

        info->name = g_strdup(features[i].name);
        info->present = model & BIT(i);
        info->enforced = features[i].flags & ENFORCED;
        info->protection = features[i].flags & PROTECTION;
        QAPI_LIST_APPEND(tail, info);
    }
    return list;
}
