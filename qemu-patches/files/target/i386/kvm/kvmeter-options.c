/*
 * kvmeter's traps and timing as text: -accel properties and HMP
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-kvmeter.h"
#include "qapi/util.h"
#include "qapi/visitor.h"
#include "qemu/cutils.h"
#include "qobject/qdict.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "kvmeter.h"
#include "kvmeter-abi.h"
#include "kvmeter-compat.h"
#include "kvmeter-cpuid.h"

#define PROPERTY_PREFIX "x-kvmeter-"

static KvmeterSettings command_line;

static bool parse_number(const char *text, uint32_t *number, Error **errp)
{
    uint64_t value;

    if (parse_uint_full(text, 10, &value) < 0 || value > UINT32_MAX) {
        error_setg(errp, "'%s' is not a number from 0 to %u", text, UINT32_MAX);
        return false;
    }
    *number = value;
    return true;
}

static bool parse_traps(KvmeterSettings *settings, const char *text,
                        Error **errp)
{
    g_auto(GStrv) words = g_strsplit_set(text, KVMETER_LIST_SEPARATORS, -1);

    settings->has_traps = true;
    g_clear_pointer(&settings->traps, qapi_free_KvmeterEventList);
    for (int i = 0; words[i] && strcmp(text, "none"); i++) {
        int event = qapi_enum_parse(&KvmeterEvent_lookup, words[i], -1, NULL);

        if (event < 0) {
            error_setg(errp, "cannot trap '%s': choose from cr3, invpcid and "
                       "invlpg, or none", words[i]);
            return false;
        }
        QAPI_LIST_PREPEND(settings->traps, event);
    }
    return true;
}

static bool parse_vcpus(KvmeterSettings *settings, const char *text,
                        Error **errp)
{
    g_auto(GStrv) words = g_strsplit_set(text, KVMETER_LIST_SEPARATORS, -1);
    uint32_t index;

    settings->has_vcpus = true;
    g_clear_pointer(&settings->vcpus, qapi_free_uint32List);
    for (int i = 0; words[i]; i++) {
        if (!parse_number(words[i], &index, errp)) {
            return false;
        }
        QAPI_LIST_PREPEND(settings->vcpus, index);
    }
    return true;
}

static bool parse_setting(KvmeterSettings *settings, const char *key,
                          const char *value, Error **errp)
{
    if (g_str_equal(key, "traps")) {
        return parse_traps(settings, value, errp);
    }
    if (g_str_equal(key, "vcpus")) {
        return parse_vcpus(settings, value, errp);
    }
    if (g_str_equal(key, "budget")) {
        settings->has_budget = true;
        return parse_number(value, &settings->budget, errp);
    }
    if (g_str_equal(key, "timing")) {
        settings->has_timing = true;
        return qapi_bool_parse(key, value, &settings->timing, errp);
    }
    error_setg(errp, "unknown setting '%s': choose from traps, budget, timing "
               "and vcpus", key);
    return false;
}

static void set_property(Object *obj, Visitor *v, const char *name,
                         void *opaque, Error **errp)
{
    g_autofree char *value = NULL;

    if (phase_check(PHASE_ACCEL_CREATED)) {
        error_setg(errp, "use x-kvmeter-set once QEMU has started");
    } else if (visit_type_str(v, name, &value, errp)) {
        parse_setting(&command_line, name + strlen(PROPERTY_PREFIX), value,
                      errp);
    }
}

void kvmeter_class_init(ObjectClass *accel)
{
    static const char *const properties[][2] = {
        { PROPERTY_PREFIX "traps", "Events to trap, e.g. cr3:invpcid:invlpg" },
        { PROPERTY_PREFIX "budget", "Stop trapping after this many exits" },
        { PROPERTY_PREFIX "timing", "Time the handling of each exit (on/off)" },
        { PROPERTY_PREFIX "vcpus", "The vCPUs to trap and time, e.g. 0:2" },
    };

    for (int i = 0; i < ARRAY_SIZE(properties); i++) {
        object_class_property_add(accel, properties[i][0], "string", NULL,
                                  set_property, NULL, NULL);
        object_class_property_set_description(accel, properties[i][0],
                                              properties[i][1]);
    }
}

const KvmeterSettings *kvmeter_command_line(void)
{
    return &command_line;
}

void hmp_x_kvmeter_set(Monitor *mon, const QDict *qdict)
{
    g_auto(GStrv) words = g_strsplit(qdict_get_str(qdict, "settings"), " ", -1);
    g_autoptr(KvmeterSettings) settings = g_new0(KvmeterSettings, 1);
    Error *err = NULL;

    for (int i = 0; words[i] && !err; i++) {
        char *equals = strchr(words[i], '=');

        if (equals) {
            *equals = '\0';
            parse_setting(settings, words[i], equals + 1, &err);
        } else if (*words[i]) {
            error_setg(&err, "expected name=value, not '%s'", words[i]);
        }
    }
    if (!err) {
        qmp_x_kvmeter_set(settings, &err);
    }
    hmp_handle_error(mon, err);
}

static void print_events(Monitor *mon, const char *title,
                         const KvmeterEventList *events)
{
    monitor_printf(mon, "%s%s", title, events ? "" : "none");
    for (; events; events = events->next) {
        monitor_printf(mon, "%s%s", KvmeterEvent_str(events->value),
                       events->next ? "," : "");
    }
}

static void print_state(Monitor *mon, const char *title,
                        const KvmeterState *state)
{
    print_events(mon, title, state->traps);
    monitor_printf(mon, " budget=%" PRIu32 " timing=%s\n", state->budget,
                   state->timing ? "on" : "off");
}

void hmp_info_kvmeter(Monitor *mon, const QDict *qdict)
{
    Error *err = NULL;
    g_autoptr(KvmeterInfo) info = qmp_x_query_kvmeter(&err);

    if (hmp_handle_error(mon, err)) {
        return;
    }

    print_events(mon, "supported: traps=", info->supported->traps);
    monitor_printf(mon, " counters=%s timing=%s cpuid-toggle=%s\n",
                   info->supported->counters ? "yes" : "no",
                   info->supported->timing ? "yes" : "no",
                   info->supported->cpuid_toggle ? "yes" : "no");
    for (KvmeterVcpuList *vcpu = info->vcpus; vcpu; vcpu = vcpu->next) {
        monitor_printf(mon, "vCPU %" PRId64 ":\n", vcpu->value->index);
        print_state(mon, "  wanted:    traps=", vcpu->value->wanted);
        print_state(mon, "  effective: traps=", vcpu->value->effective);
        print_events(mon, "  observed:  ", vcpu->value->observed);
        monitor_printf(mon, "\n");
    }
    kvmeter_cpuid_print(mon, info->cpuid_mask);
}
