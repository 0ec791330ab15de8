/*
 * kvmeter's CPUID mask
 *
 * X86CPU always describes the model that QEMU was started with.  The mask is
 * taken out of KVM's copy of CPUID alone, right after a vCPU has been reset.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-kvmeter-cpuid.h"
#include "qapi/util.h"
#include "qemu/error-report.h"
#include "qobject/qdict.h"
#include "cpu.h"
#include "migration/misc.h"
#include "migration/vmstate.h"
#include "monitor/hmp.h"
#include "monitor/monitor.h"
#include "system/reset.h"
#include "system/runstate.h"
#include "system/system.h"
#include "kvmeter-compat.h"
#include "kvmeter-cpuid.h"
#include "kvmeter-features.h"

/* As many as KVM takes */
#define MAX_CPUID_ENTRIES 256

typedef struct VcpuCpuid {
    struct kvmeter_cpuid model;
    KvmeterFeatures masked;
    bool created;
} VcpuCpuid;

/* All under the BQL */
static VcpuCpuid *vcpus;
static strList *command_line;
static KvmeterFeatures model, effective, wanted;
/* at_reset: no guest has run, or been loaded, since the last reset */
static bool at_reset = true, guest_has_run, ever_masked;
static uint64_t epoch;

/* The stream carries no CPUID, so the other side could not check the mask */
static const VMStateDescription vmstate_mask = {
    .name = "kvmeter-cpuid-mask",
    .unmigratable = true,
};

static void set_masks(KvmeterFeatures new_effective, KvmeterFeatures new_wanted)
{
    vmstate_unregister(NULL, &vmstate_mask, &effective);
    if (new_effective || new_wanted) {
        vmstate_register(NULL, 0, &vmstate_mask, &effective);
        ever_masked = true;
    }
    if (new_effective != effective) {
        epoch++;
    }
    effective = new_effective;
    wanted = new_wanted;
}

uint64_t kvmeter_epoch(void)
{
    return epoch;
}

static uint32_t *find_word(struct kvm_cpuid2 *table, int word)
{
    uint32_t leaf = word == KVMETER_LEAF_1_ECX ? 1 :
                    word == KVMETER_LEAF_80000008_EBX ? 0x80000008 : 7;

    for (int i = 0; i < table->nent; i++) {
        struct kvm_cpuid_entry2 *entry = &table->entries[i];

        if (entry->function != leaf || entry->index) {
            continue;
        }
        switch (word) {
        case KVMETER_LEAF_1_ECX:
        case KVMETER_LEAF_7_ECX:
            return &entry->ecx;
        case KVMETER_LEAF_7_EDX:
            return &entry->edx;
        default:
            return &entry->ebx;
        }
    }
    return NULL;
}

static struct kvmeter_cpuid read_words(struct kvm_cpuid2 *table)
{
    struct kvmeter_cpuid cpuid = {};

    for (int i = 0; i < KVMETER_CPUID_WORDS; i++) {
        uint32_t *word = find_word(table, i);

        cpuid.words[i] = word ? *word : 0;
    }
    return cpuid;
}

/* Give @table the maskable features of @vcpu's model, less @mask */
static void mask_table(struct kvm_cpuid2 *table, const VcpuCpuid *vcpu,
                       KvmeterFeatures mask)
{
    struct kvmeter_cpuid others = read_words(table);
    struct kvmeter_cpuid masked = vcpu->model, unmaskable = vcpu->model;

    kvmeter_features_clear(&others, -1);
    kvmeter_features_clear(&unmaskable, -1);
    kvmeter_features_clear(&masked, mask);
    for (int i = 0; i < KVMETER_CPUID_WORDS; i++) {
        uint32_t *word = find_word(table, i);

        if (word) {
            *word = others.words[i] | (masked.words[i] & ~unmaskable.words[i]);
        }
    }
}

/* KVM's table, which is empty for a new vCPU */
static struct kvm_cpuid2 *get_table(CPUState *cs)
{
    struct kvm_cpuid2 *table;

    table = g_malloc0(sizeof(*table) +
                      MAX_CPUID_ENTRIES * sizeof(*table->entries));
    table->nent = MAX_CPUID_ENTRIES;
    if (kvm_vcpu_ioctl(cs, KVM_GET_CPUID2, table) < 0) {
        table->nent = 0;
    }
    return table;
}

int kvmeter_cpuid_sync(CPUState *cs, Error **errp)
{
    VcpuCpuid *vcpu = &vcpus[cs->cpu_index];
    int ret;

    if (vcpu->masked == effective) {
        return 0;
    }

    if (kvm_vm_check_extension(cs->kvm_state, KVMETER_CPUID)) {
        struct kvmeter_cpuid cpuid = vcpu->model;

        kvmeter_features_clear(&cpuid, effective);
        ret = kvmeter_set_attr(cs, KVMETER_CPUID, &cpuid);
    } else {
        /* Stock KVM takes this as long as the vCPU has never run */
        g_autofree struct kvm_cpuid2 *table = get_table(cs);

        mask_table(table, vcpu, effective);
        ret = table->nent ? kvm_vcpu_ioctl(cs, KVM_SET_CPUID2, table) : -EIO;
    }
    if (ret < 0) {
        error_setg_errno(errp, -ret, "KVM refused the CPUID mask for vCPU %d",
                         cs->cpu_index);
        return ret;
    }
    vcpu->masked = effective;
    return 0;
}

#define TYPE_KVMETER_RESET "kvmeter-cpuid-reset"

typedef struct KvmeterReset {
    Object parent;
    ResettableState state;
} KvmeterReset;

static ResettableState *reset_get_state(Object *obj)
{
    return &container_of(obj, KvmeterReset, parent)->state;
}

static void reset_hold(Object *obj, ResetType type)
{
    /* Waking from S3 resets the machine too, under a guest that lives on */
    if (type == RESET_TYPE_COLD) {
        set_masks(wanted, wanted);
    }
    at_reset = type == RESET_TYPE_COLD;
}

static void reset_class_init(ObjectClass *oc, KvmeterClassData *data)
{
    RESETTABLE_CLASS(oc)->get_state = reset_get_state;
    RESETTABLE_CLASS(oc)->phases.hold = reset_hold;
}

static const TypeInfo kvmeter_cpuid_types[] = {
    {
        .name = TYPE_KVMETER_RESET,
        .parent = TYPE_OBJECT,
        .instance_size = sizeof(KvmeterReset),
        .class_init = reset_class_init,
        .interfaces = (InterfaceInfo[]) { { TYPE_RESETTABLE_INTERFACE }, { } },
    },
};

DEFINE_TYPES(kvmeter_cpuid_types)

static void note_run_state(void *opaque, bool running, RunState state)
{
    guest_has_run |= running;
    at_reset &= !running;
}

static bool parse_mask(const strList *names, KvmeterFeatures *mask,
                       Error **errp)
{
    if (!kvmeter_features_parse(names, model, mask, errp)) {
        return false;
    }
    if (*mask && (only_migratable || migration_is_running() ||
                  runstate_check(RUN_STATE_INMIGRATE))) {
        error_setg(errp, "a VM that is being migrated, or must stay "
                   "migratable, cannot have a CPUID mask");
        return false;
    }
    if (*mask && current_machine->cgs) {
        error_setg(errp, "a confidential guest cannot have a CPUID mask");
        return false;
    }
    return true;
}

static bool init_machine(const struct kvmeter_cpuid *first_model, Error **errp)
{
    g_autoptr(strList) warnings = NULL;
    KvmeterFeatures mask;

    vcpus = g_new0(VcpuCpuid, current_machine->smp.max_cpus);
    model = kvmeter_features_in(first_model);
    /* Not 0, so that a restarted or migrated VM has another */
    epoch = g_get_real_time();
    qemu_register_resettable(object_new(TYPE_KVMETER_RESET));
    qemu_add_vm_change_state_handler(note_run_state, NULL);

    if (!parse_mask(command_line, &mask, errp)) {
        return false;
    }
    warnings = kvmeter_features_warnings(mask, model);
    for (strList *warning = warnings; warning; warning = warning->next) {
        warn_report("%s", warning->value);
    }
    set_masks(mask, mask);
    return true;
}

int kvmeter_cpuid_init_vcpu(CPUState *cs, struct kvm_cpuid2 *table)
{
    struct kvmeter_cpuid cpuid = read_words(table);
    g_autofree struct kvm_cpuid2 *parked = NULL;
    VcpuCpuid *vcpu;
    Error *err = NULL;

    /* Not every machine sees to that, and our arrays rely on it */
    if (cs->cpu_index >= current_machine->smp.max_cpus) {
        error_report("the machine has room for only %u vCPUs",
                     current_machine->smp.max_cpus);
        return -EINVAL;
    }
    if (!vcpus && !init_machine(&cpuid, &err)) {
        error_report_err(err);
        return -EINVAL;
    }

    vcpu = &vcpus[cs->cpu_index];
    vcpu->model = cpuid;
    parked = get_table(cs);
    if (!parked->nent) {
        /* If a reset has replaced KVM's VM, the counters start again too */
        epoch += vcpu->created;
        vcpu->created = true;
        vcpu->masked = 0;
    }
    if (!parked->nent || !ever_masked) {
        return 0;
    }

    /* KVM takes no other table than it has; the sync will catch up */
    mask_table(table, vcpu, vcpu->masked);
    return 1;
}

static void sync_on_vcpu(CPUState *cs, run_on_cpu_data errp)
{
    kvmeter_cpuid_sync(cs, errp.host_ptr);
}

/* The VM is stopped.  Returns at the first failure. */
static bool apply_now(KvmeterFeatures mask, Error **errp)
{
    ERRP_GUARD();
    CPUState *cs;

    set_masks(mask, mask);
    CPU_FOREACH(cs) {
        run_on_cpu(cs, sync_on_vcpu, RUN_ON_CPU_HOST_PTR(errp));
        if (*errp) {
            return false;
        }
    }
    return true;
}

KvmeterCpuidMask *kvmeter_cpuid_query(void)
{
    KvmeterCpuidMask *info = g_new0(KvmeterCpuidMask, 1);

    info->effective = kvmeter_features_names(effective);
    info->has_pending = wanted != effective;
    info->pending = info->has_pending ? kvmeter_features_names(wanted) : NULL;
    info->warnings = kvmeter_features_warnings(wanted, model);
    info->features = kvmeter_features_describe(model);
    return info;
}

KvmeterCpuidMask *qmp_x_kvmeter_set_cpuid_mask(strList *features, Error **errp)
{
    KvmeterFeatures mask, old_effective = effective, old_wanted = wanted;
    bool at_once = at_reset && runstate_check(RUN_STATE_PRELAUNCH);

    if (!vcpus) {
        error_setg(errp, "a CPUID mask needs a vCPU that runs on KVM");
        return NULL;
    }
    if (!parse_mask(features, &mask, errp)) {
        return NULL;
    }
    if (mask != effective && (guest_has_run || !at_once) &&
        !kvm_vm_check_extension(kvm_state, KVMETER_CPUID)) {
        error_setg(errp, "changing CPUID after the guest has run needs the "
                   "kvmeter patches in KVM: start QEMU again with the mask");
        return NULL;
    }

    if (!at_once) {
        set_masks(effective, mask);
    } else if (!apply_now(mask, errp)) {
        /* The guest must never see two kinds of vCPU */
        apply_now(old_effective, &error_fatal);
        set_masks(old_effective, old_wanted);
        return NULL;
    }
    return kvmeter_cpuid_query();
}

static strList *split_names(const char *text)
{
    g_auto(GStrv) words = g_strsplit_set(text, KVMETER_LIST_SEPARATORS, -1);
    strList *names = NULL, **tail = &names;

    for (int i = 0; words[i] && strcmp(text, "none"); i++) {
        QAPI_LIST_APPEND(tail, g_strdup(words[i]));
    }
    return names;
}

static void print_names(Monitor *mon, const char *title, const strList *names)
{
    monitor_printf(mon, "%s:%s", title, names ? "" : " none");
    for (; names; names = names->next) {
        monitor_printf(mon, " %s", names->value);
    }
    monitor_printf(mon, "\n");
}

void kvmeter_cpuid_print(Monitor *mon, const KvmeterCpuidMask *mask)
{
    print_names(mon, "CPUID mask", mask->effective);
    if (mask->has_pending) {
        print_names(mon, "CPUID mask after the next reset", mask->pending);
    }
    for (strList *warning = mask->warnings; warning; warning = warning->next) {
        monitor_printf(mon, "warning: %s\n", warning->value);
    }
}

void hmp_x_kvmeter_set_cpuid_mask(Monitor *mon, const QDict *qdict)
{
    g_autoptr(strList) names = split_names(qdict_get_str(qdict, "features"));
    g_autoptr(KvmeterCpuidMask) mask = NULL;
    Error *err = NULL;

    mask = qmp_x_kvmeter_set_cpuid_mask(names, &err);
    if (!hmp_handle_error(mon, err)) {
        kvmeter_cpuid_print(mon, mask);
    }
}

static void set_mask_property(Object *obj, const char *value, Error **errp)
{
    if (vcpus) {
        error_setg(errp, "use x-kvmeter-set-cpuid-mask once QEMU has started");
        return;
    }
    qapi_free_strList(command_line);
    command_line = split_names(value);
}

void kvmeter_cpuid_class_init(ObjectClass *accel)
{
    object_class_property_add_str(accel, "x-kvmeter-cpuid-mask", NULL,
                                  set_mask_property);
    object_class_property_set_description(accel, "x-kvmeter-cpuid-mask",
        "CPUID features to hide from the guest, e.g. pcid:invpcid");
}
